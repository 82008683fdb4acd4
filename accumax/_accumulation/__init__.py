"""Accumulation across steps."""
