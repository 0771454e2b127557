"""Cuts work that is too large for one launch, or for the memory limit, into parts."""
