"""What runs beside a step: `check_exact`, `fit_size`, `convert_state` and `split_by_length`."""
