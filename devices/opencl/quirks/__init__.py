"""What works around a driver or pyopencl, or changes the process. Each file gives its reason."""
