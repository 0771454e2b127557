"""What the CPU schedules are made of: vectors, the loops over them, tiles and their costs."""
