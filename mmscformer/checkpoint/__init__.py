"""Reads any checkpoint without running it, and fits its tensors to a model."""

# Importing mmengine imports our backbones, which import this package's modules. Doing it first
# keeps them from seeing a half-imported module.
import mmengine  # noqa: F401
