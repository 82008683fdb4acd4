import pytest

import one_line


def test_the_one_line_keeps_the_losses_and_cuts_the_peak():
    (whole, whole_peak), (split, split_peak) = one_line.main(["--batch-size=48", "--memory-budget=4MB", "--updates=2"])
    assert split == pytest.approx(whole, rel=1e-4)
    assert split_peak <= 4e6 < whole_peak / 2
