"""Schedules decide how a workload is looped over and shared out, and write that as the loop IR."""
