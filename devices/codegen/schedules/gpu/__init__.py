"""Schedules for GPUs: work-groups of scalar work-items, whose accesses coalesce."""
