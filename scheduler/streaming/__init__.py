"""Many calls as one stream or batch."""
