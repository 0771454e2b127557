"""The handlers that record NumPy's functions. Importing a module registers its handlers."""
