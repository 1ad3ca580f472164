"""TorchScript's entry points, which users of older torch call and 2.16 no longer exports."""

from torch.jit._script import script
from torch.jit._serialization import load, save
from torch.jit._trace import trace

__all__ = ["load", "save", "script", "trace"]
