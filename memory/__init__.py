"""Tensors, the memory behind them, and the order in which it may be touched."""
