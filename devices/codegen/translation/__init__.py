"""Translates a whole Python function of loops over numbers and arrays into the loop IR.

It serves the bodies whose operations are too many and too small to record. Only a function with no
effect but on its arrays is translated. So the kernel needs no error of its own: wherever Python
would raise, or a case is rare, it gives up, and the function is called instead.
"""
