"""The schedules for CPUs: explicit vectors in long loops, over tiles that threads share out."""
