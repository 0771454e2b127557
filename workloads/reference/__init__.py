"""What each operation computes, defined with NumPy. Every device must agree with it."""
