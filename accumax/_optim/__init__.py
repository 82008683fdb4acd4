"""Optimizers: `adamw`, `adagrad`, `pack`, clipping and half precision."""
