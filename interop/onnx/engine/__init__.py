"""Treadle's own engine: from an ONNX graph to a recorded one."""
