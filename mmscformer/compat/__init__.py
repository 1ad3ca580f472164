"""Process-wide repairs to the stock stack, for what no registry reaches."""

from . import mmcv_ext, python_314, registration

__all__ = ["apply", "mmcv_ext"]


def apply() -> None:
    """Apply every repair. Calling it again changes nothing."""
    mmcv_ext.install()
    python_314.install()
    registration.install()
