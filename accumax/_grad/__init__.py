"""Gradients inside one step: `batch_grad`."""
