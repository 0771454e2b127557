"""The CPU pool: worker threads that run functions, and workloads in tiles."""
