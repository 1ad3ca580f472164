"""Puts our backbone into any mmdet or mmseg config."""

from .job import Swapped, swap

__all__ = ["Swapped", "swap"]
