"""NNX modules as pure functions. This is imported only when a module is given."""
