"""Transformations of the IR: fusing a dataflow into steps, and splitting a step into chunks."""
