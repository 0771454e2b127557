"""Programs, and the steps that devices compile."""
