"""A ``pickle_module`` for ``torch.load`` that builds tensors and plain data, and nothing else.

``weights_only=True`` refuses every stock mmengine checkpoint, and cannot be extended on torch 2.1.
The objects that those files hold are therefore rebuilt here as plain values, or dropped; their
real classes are never called.
"""

import pickle
from collections import OrderedDict
from collections.abc import Callable
from typing import IO, Any

import numpy as np
import torch


class ForbiddenObjectError(pickle.UnpicklingError):
    """The file asks for a class or function that is not allowed. The argument names it."""


class _Dropped:
    """Stands in for an object that holds nothing we use."""

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _Dtype:
    def __init__(self, code: str, *flags: object) -> None:
        self.code = code
        self.byte_order: Any = "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.byte_order = state[1]

    def decode(self, raw: bytes) -> np.ndarray:
        dtype = np.dtype(self.code)
        if dtype.kind not in "biufSU":
            raise ForbiddenObjectError(f"a numpy array of {dtype}")
        return np.frombuffer(raw, dtype.newbyteorder(self.byte_order))


class _ArrayAsList(list[Any]):
    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, is_fortran, raw = state[-4:]
        array = dtype.decode(raw).reshape(shape or -1, order="F" if is_fortran else "C")
        self.extend(array.tolist())


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
    "torch.Size": tuple,
    "torch.device": lambda *parts: ":".join(map(str, parts)),
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": dict,
    "collections.deque": lambda items=(), maxlen=None: list(items),
    "builtins.set": set,
    "builtins.getattr": _Dropped,  # HistoryBuffer pickles four of its own methods.
    "_codecs.encode": lambda text, encoding: text.encode("latin1"),
    "builtins.bytes": lambda: b"",
    "numpy.dtype": _Dtype,
    "numpy.core.multiarray._reconstruct": lambda *_: _ArrayAsList(),
    "numpy.core.multiarray.scalar": lambda dtype, raw: dtype.decode(raw).item(),
    "pathlib.PosixPath": lambda *parts: "/".join(parts),
    "pathlib.WindowsPath": lambda *parts: "/".join(parts),
}
_CLASSES: dict[str, type] = {
    "mmengine.logging.history_buffer.HistoryBuffer": _Dropped,
    "argparse.Namespace": _Dropped,
    "numpy.ndarray": _Dropped,
}
_MODULE_ALIASES = {"__builtin__": "builtins", "numpy._core.multiarray": "numpy.core.multiarray"}


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{_MODULE_ALIASES.get(module, module)}.{name}"
        # A pickle can set attributes on what this returns, so return throwaway wrappers.
        if full_name in _FUNCTIONS:
            return lambda *args: _FUNCTIONS[full_name](*args)
        if full_name in _CLASSES:
            return type(name, (_CLASSES[full_name],), {})
        if full_name == "mmengine.config.config.ConfigDict":
            return lambda *args: {}
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        raise ForbiddenObjectError(full_name)


def load(file: IO[bytes], **options: Any) -> Any:
    return Unpickler(file, **options).load()
