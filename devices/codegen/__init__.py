"""Turns built-in workloads into kernels: schedules build the loop IR, and printers spell it."""
