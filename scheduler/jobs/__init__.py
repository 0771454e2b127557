"""Jobs: their arguments, their states, and the running of functions and plans."""
