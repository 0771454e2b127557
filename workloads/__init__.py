"""What can be computed: workloads, the recorder that finds them, and their fusion."""
