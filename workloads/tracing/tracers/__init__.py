"""Tracers, and the recording that they add to."""
