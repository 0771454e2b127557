"""How trio tasks, asyncio tasks and plain threads wait. All else is the same for the three."""
