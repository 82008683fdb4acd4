"""Flags, data, plots and checkpoints, kept out of the examples so that the accumax lines stand out."""
