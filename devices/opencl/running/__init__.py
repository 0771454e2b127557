"""Runs tasks: prepares their commands, enqueues them in batches, and sees them end."""
