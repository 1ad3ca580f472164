"""For the interpreters that tests start: a third of their time goes on collecting garbage."""

import atexit
import gc

gc.set_threshold(1_000_000)
atexit.register(gc.freeze)
