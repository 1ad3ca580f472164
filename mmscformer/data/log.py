"""Messages from code that also runs without mmengine."""

import sys
from typing import Any


def run_logger() -> Any:
    """mmengine's current logger, or None where that is not in use."""
    logging = sys.modules.get("mmengine.logging")
    return logging and logging.MMLogger.get_current_instance()


def warn(message: str) -> None:
    if logger := run_logger():
        logger.warning(message)
    else:
        print(f"warning: {message}", file=sys.stderr)


def is_main_process() -> bool:
    distributed = sys.modules.get("mmengine.dist")
    return distributed is None or distributed.is_main_process()
