"""Chooses the plan that should finish first, from measured times and each device's backlog.

This is a pure policy: it reads no clock and starts no thread, so it can be simulated.
"""

from .candidate import SHORT_SECONDS, Candidate, Placeable
from .policy import Assignment, Candidates, Placement

__all__ = ["SHORT_SECONDS", "Assignment", "Candidate", "Candidates", "Placeable", "Placement"]
