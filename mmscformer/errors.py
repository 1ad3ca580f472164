"""The errors that a user can put right. The commands print them without a traceback."""


class UserError(Exception):
    """A mistake in the input or the set-up. The message says what, where, and the remedy."""


class ConfigError(UserError, ValueError):
    """A config, option or argument is wrong."""


class DataError(UserError):
    """A data set is missing or unusable."""


class CheckpointError(UserError):
    """A checkpoint cannot be read or written, or does not fit the model."""


class MissingDependencyError(UserError, ImportError):
    """An optional package is not installed."""


class UnsupportedOpError(UserError, NotImplementedError):
    """A model needs a compiled mmcv op, or a mode of one, that has no fallback."""


class DivergenceError(UserError):
    """The loss or the weights stopped being finite."""


class ExportError(UserError):
    """An exported model does not compute what the original does."""
