"""The two charts of the manual."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.harness import Row, Table

BLUE, GREY = "#2563a8", "#777777"

# A label, the start of a table's title, and the peer's row in it.
HEADLINES = [
    ("Window of 8, vs optax.MultiSteps", "A window of 8", "optax.MultiSteps"),
    ("100 hardest of 10,000, vs a masked backward pass", "The 100 hardest", "masked backward pass"),
    ("AdamW, 500 tensors packed, vs optax.adamw", "AdamW on 500", "optax.adamw"),
    ("AdamW, 500 tensors packed, vs torch fused", "AdamW on 500", "torch fused AdamW"),
    ("AdamW, large tensors, vs optax.adamw", "AdamW on 6", "optax.adamw"),
    ("AdamW, large tensors, vs torch fused", "AdamW on 6", "torch fused AdamW"),
    ("Sparse Adagrad, 1M rows, vs dense Optax", "Adagrad on 8,192 Zipf ids of 1,000,000", "dense optax.adagrad"),
    ("Sparse Adagrad, 1M rows, vs torch sparse", "Adagrad on 8,192 Zipf ids of 1,000,000", "torch sparse Adagrad"),
]


def draw(tables: Sequence[Table], folder: Path) -> None:
    def row(title: str, name: str) -> Row:
        return next(row for table in tables if table.title.startswith(title) for row in table.rows if row[""] == name)

    folder.mkdir(parents=True, exist_ok=True)
    figure = Figure((8, 3.4), layout="constrained")
    axes = figure.subplots()
    ratios = [row(title, peer)["ratio"] for _, title, peer in HEADLINES]
    colors = [BLUE if ratio >= 1 else GREY for ratio in ratios]
    bars = axes.barh([label for label, *_ in HEADLINES], [ratio - 1 for ratio in ratios], left=1, color=colors)
    axes.bar_label(bars, [f"{ratio:.1f}x" for ratio in ratios], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.3, 2.5 * max(ratios)), xlabel="times as fast as the peer, on a CPU")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(folder / "ratios.png", dpi=110)

    figure = Figure((6, 3.4), layout="constrained")
    axes, sizes = figure.subplots(), [100_000, 1_000_000, 10_000_000]
    for name, color in (("dense optax.adagrad", GREY), ("sparse_rows(adagrad)", BLUE)):
        times = [row(f"Adagrad on 8,192 Zipf ids of {size:,} ", name)["median ms"] for size in sizes]
        axes.loglog(sizes, times, "o-", color=color, label=name)
    axes.set(xlabel="rows in the table", ylabel="ms for an update of 8,192 ids")
    axes.legend(frameon=False)
    figure.savefig(folder / "sparse_rows.png", dpi=110)
