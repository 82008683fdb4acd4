"""The charts of the manual, drawn from the tables on its page of benchmarks."""

from pathlib import Path

from matplotlib.figure import Figure

BLUE, GREY = "#2563a8", "#777777"

# A label, the start of a table's title, and the peer's row in it.
HEADLINES = [
    ("Window of 8, vs optax.MultiSteps", "A window of 8", "optax.MultiSteps"),
    ("microbatch, vs optax.microbatch", "One Optax update of a transformer", "optax.microbatch"),
    ("Transformer update, vs optax.MultiSteps", "One update of a transformer", "optax.MultiSteps"),
    ("Transformer update, vs optax.microbatch", "One update of a transformer", "optax.microbatch"),
    ("Padded text, vs optax.microbatch", "3 updates of a transformer", "optax.microbatch"),
    ("100 hardest of 10,000, vs a masked backward pass", "The 100 hardest of", "masked backward pass"),
    ("Triplet mining, vs pytorch-metric-learning", "The 100 hardest semi", "pytorch-metric-learning, the miner alone"),
    ("AdamW, 500 tensors packed, vs optax.adamw", "AdamW on 500", "optax.adamw"),
    ("Clip and AdamW, large tensors, vs Optax", "Clipping and AdamW", "Optax's pair"),
    ("Clip and AdamW, large tensors, vs torch fused", "Clipping and AdamW", "torch's clip and fused AdamW"),
    ("DLRM window, vs dense optax.MultiSteps", "A window of 4 of a DLRM", "dense optax.MultiSteps"),
    ("Sparse Adagrad, 81,920 ids, vs torch sparse", "Adagrad on 81,920", "torch sparse Adagrad"),
    ("Embedding bags, vs FBGEMM", "A whole row-wise Adagrad step, 4,096 bags of 20*", "FBGEMM"),
]
MODELS = "H100: other people's steps under accumax.jit"


def rows_of(page: str, title: str) -> dict[str, dict[str, str]]:
    table = page[page.index(f"**{title}") :].split("\n\n")[1]
    header, _, *rows = ([x.strip() for x in line.split("|")[1:-1]] for line in table.splitlines())
    return {cells[0]: dict(zip(header, cells, strict=True)) for cells in rows}


def cell(page: str, title: str, row: str, column: str) -> float:
    return float(rows_of(page, title)[row][column].replace(",", ""))


def memory_of_models(page: str) -> Figure:
    names = [name for name, row in rows_of(page, MODELS).items() if row["plain GiB"]]
    figure = Figure((8, 0.9 + 0.5 * len(names)), layout="constrained")
    axes = figure.subplots()
    for shift, column, label, color in ((-0.2, "plain GiB", "jax.jit", GREY), (0.2, "GiB", "accumax.jit", BLUE)):
        peaks = [cell(page, MODELS, name, column) for name in names]
        drawn = axes.barh([i + shift for i in range(len(names))], peaks, 0.4, color=color, label=label)
        axes.bar_label(drawn, [f"{x:.0f}" for x in peaks], padding=3)
    axes.set(yticks=range(len(names)), yticklabels=names, xlabel="peak GiB of a training step, compiled for an H100")
    axes.invert_yaxis()
    axes.legend(frameon=False, loc="lower right")
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def bars(labels: list[str], values: list[float], colors: list[str], start: float, unit: str) -> Figure:
    figure = Figure((8, 0.8 + 0.32 * len(labels)), layout="constrained")
    axes = figure.subplots()
    drawn = axes.barh(labels, [value - start for value in values], left=start, color=colors)
    axes.bar_label(drawn, [f"{value:.1f}{unit}" for value in values], padding=3)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def draw(page: str, folder: Path) -> None:
    ratios = [cell(page, title, peer, "ratio") for _, title, peer in HEADLINES]
    figure = bars([x[0] for x in HEADLINES], ratios, [BLUE if ratio >= 1 else GREY for ratio in ratios], 1, "x")
    axes = figure.axes[0]
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.5 * min(ratios), 2.5 * max(ratios)), xlabel="times as fast as the peer, on a CPU")
    axes.xaxis.set_major_formatter("{x:g}")
    figure.savefig(folder / "ratios.png", dpi=110)

    memory_of_models(page).savefig(folder / "memory.png", dpi=110)

    figure = Figure((6, 3.4), layout="constrained")
    axes, sizes = figure.subplots(), [100_000, 1_000_000, 10_000_000]
    for name, color in (("dense optax.adagrad", GREY), ("sparse_rows(adagrad)", BLUE)):
        times = [cell(page, f"Adagrad on 8,192 Zipf ids of {size:,} ", name, "median ms") for size in sizes]
        axes.loglog(sizes, times, "o-", color=color, label=name)
    axes.set(xlabel="rows in the table", ylabel="ms for an update of 8,192 ids")
    axes.legend(frameon=False)
    figure.savefig(folder / "sparse_rows.png", dpi=110)
