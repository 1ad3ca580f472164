"""Tries on this machine what cannot be tested on every kind: ``env --check``."""

from .job import Checkup, check_environment

__all__ = ["Checkup", "check_environment"]
