import gc

gc.set_threshold(100_000)  # By default, a third of importing the toolboxes is collecting garbage.
