"""Reading a loss: whether it is a mean over the examples, and of how many things."""
