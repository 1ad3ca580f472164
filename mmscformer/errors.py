"""The errors that a user can fix. The commands print them without a traceback."""

NO_MIXED_PRECISION = (
    "--amp needs a CUDA GPU, or a CPU with bfloat16 instructions, and this device has neither. "
    "Leave it out. For speed on a CPU, try `mmscformer export --int8`."
)


class UserError(Exception):
    """A mistake in the input or the set-up. The message says what is wrong and how to fix it."""

    def __init__(self, *args: object) -> None:
        # PyTorch re-raises a data worker's error with the whole traceback as its message.
        if args and str(args[0]).startswith(f"Caught {type(self).__name__} in DataLoader worker"):
            args = (str(args[0]).rpartition(f"{type(self).__name__}: ")[2].strip(),)
        super().__init__(*args)


class ConfigError(UserError, ValueError):
    """A config, option or argument is wrong."""


class DataError(UserError):
    """A dataset is missing or unusable."""


class CheckpointError(UserError):
    """A checkpoint cannot be read or written, or does not fit the model."""


class MissingDependencyError(UserError, ImportError):
    """An optional package is not installed."""


class UnsupportedOpError(UserError, NotImplementedError):
    """A model needs a compiled mmcv op, or a mode of one, that has no fallback."""


class ResourceError(UserError):
    """The machine ran out of memory."""


class DivergenceError(UserError):
    """The loss or the weights stopped being finite."""


class ExportError(UserError):
    """An exported model does not compute what the original does."""
