"""Times our backbones beside their peers, or a config's whole model."""

from .comparing import benchmark
from .report import BenchmarkReport

__all__ = ["BenchmarkReport", "benchmark"]
