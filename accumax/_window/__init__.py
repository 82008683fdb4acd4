"""Accumulation across calls: `accumulate` and `MultiSteps`."""
