"""Memory spaces and their allocators: pooling, reuse by liveness, and the memory limit."""
