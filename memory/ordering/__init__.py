"""Dependency tracking: which bytes each access touches, and so which accesses must wait."""
