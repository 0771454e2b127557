"""The utilities under every layer: completions, threads, priorities, metrics and limits."""
