"""Handlers that are made of other recorded operations."""
