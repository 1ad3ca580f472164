"""Plots of what a backbone's features hold."""

from .analysing import analyze

__all__ = ["analyze"]
