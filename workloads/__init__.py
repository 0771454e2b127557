"""The compiler's front end: from a NumPy function to a program of device-independent steps.

`pipeline`, `graph` and `custom` are what users call. `tracing` records a function as a dataflow
graph of the primitives in `ir`, and `passes` fuses that graph into steps. `reference` defines each
operation with NumPy, and `functions` adds those that NumPy lacks.
"""
