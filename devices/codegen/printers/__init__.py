"""Spells a function of the loop IR as LLVM IR, for the pool, or as OpenCL C."""
