"""How a pipeline's body is run, when it isn't simply recorded by its caller."""
