"""Says what is wrong with a config's model, when it cannot be built."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import ConfigError


@contextmanager
def bad_model_explained() -> Iterator[None]:
    """An unknown type gives a KeyError, and an unknown argument a TypeError."""
    try:
        yield
    except (KeyError, TypeError) as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise ConfigError(
            f"The config's model cannot be built: {' '.join(map(str, error.args))} "
            f"({type(error).__name__} at {Path(place.filename).name}:{place.lineno})\nCheck the "
            "spelling. When you replace a part with one of another type, give it _delete_=True."
        ) from error
