"""Treadle runs array work from async Python on every CPU core and OpenCL device at once."""
