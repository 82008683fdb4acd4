"""Optimizers, and the wrappers that change what an optimizer sees."""
