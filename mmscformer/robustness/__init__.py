"""A classifier's accuracy under corruptions, shifts of domain, and attacks."""

from .scoring import RobustnessReport, score_robustness

__all__ = ["RobustnessReport", "score_robustness"]
