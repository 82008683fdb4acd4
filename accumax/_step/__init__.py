"""The training step: `make_step` and `apply_gradients`."""
