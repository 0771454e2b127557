"""ONNX's operators, each a few lines of NumPy that work on arrays and tracers alike.

To add one, write a function with `@operator`. `table` says what its annotations mean.
"""

from . import arithmetic, layers, movement, quantized, reducing, resizing, shapes, spatial

#: Importing these registers their operators.
MODULES = (arithmetic, layers, movement, quantized, reducing, resizing, shapes, spatial)
