"""Turns built-in workloads into OpenCL C. Nothing here calls a driver."""
