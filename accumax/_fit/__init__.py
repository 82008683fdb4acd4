"""`accumax.jit`: measuring the memory of a step, and choosing the setting of `microbatch` with which it fits."""
