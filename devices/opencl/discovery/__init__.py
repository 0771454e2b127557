"""Finds the OpenCL devices, probes them in another process, and opens those that work."""
