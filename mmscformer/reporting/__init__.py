"""``report``: one page on how a run went, and where its model fails."""

from .job import Report, report

__all__ = ["Report", "report"]
