"""Runs compiled kernels on the cores without the GIL: one thread leads, and idle cores help."""
