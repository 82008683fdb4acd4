"""Gradients inside one step."""
