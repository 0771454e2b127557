"""From a dataflow and where its tensors are, to plans, and the choice among them."""
