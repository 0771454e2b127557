"""What every layer stands on: completions, threads, priorities, metrics and limits."""
