"""The commands as functions, one module each. ``mmscformer`` exports them."""
