"""Reads any checkpoint without running it, and fits its tensors to a model."""

# First, because it triggers the import of our backbones, which need this package's modules whole.
import mmengine  # noqa: F401
