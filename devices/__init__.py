"""What computes: the CPU pool and OpenCL devices, behind one protocol."""
