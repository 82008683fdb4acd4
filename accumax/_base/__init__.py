"""Helpers that every stage shares: argument checks, dtypes, trees, the weighted average and mesh axes."""
