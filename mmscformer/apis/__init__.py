"""The commands as Python functions. ``mmscformer`` exports them."""
