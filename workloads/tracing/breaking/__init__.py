"""What happens where a body needs values: breaks, segments, and what it captures."""
