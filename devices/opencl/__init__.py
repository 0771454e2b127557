"""OpenCL devices. No other package imports pyopencl."""
