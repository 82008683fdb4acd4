"""NNX modules as pure functions. Only `accumax.flax` imports this, and only when it is given a module."""
