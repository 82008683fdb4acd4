"""Choosing hard examples."""
