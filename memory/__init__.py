"""Tensors' memory: handles, where their bytes are, and the order in which jobs may touch them.

A `handle` refers to an `extent` of a `storage`, which tracks the spaces that hold valid copies.
`sources` imports memory from elsewhere, `allocation` provides and limits our own, and `ordering`
makes conflicting accesses wait.
"""
