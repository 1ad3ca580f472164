"""The way to the paper's tables: the commands to run, and their results beside the paper's."""

from .gathering import gather_table
from .plan import plan_table
from .report import TableReport

__all__ = ["TableReport", "gather_table", "plan_table"]
