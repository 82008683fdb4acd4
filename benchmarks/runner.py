"""Run benchmarks, each suite in a process of its own, and print their tables."""

import argparse
import dataclasses
import importlib
import importlib.metadata
import json
import multiprocessing
import os
import platform
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.harness import TINY, Table

SUITES = [
    "fitting",
    "splitting",
    "accumulation",
    "steps",
    "gradients",
    "mining",
    "optimizers",
    "compilation",
    "sparse",
    "tables",
]
SUITES += ["growth", "one_card", "ragged", "devices", "quality", "selection"]
H100_SUITES = ["h100", "h100_memory", "h100_language_model", "h100_remat", "h100_devices"]
MODEL_SUITES = ["models"]  # These need the packages of `make bench-models`.
# The manual leaves out these columns, the tables whose titles start so, and the suites that it has no marker for.
MINOR_COLUMNS = ("spread ms", "compile s", "in all", "kernels outside loops")
MINOR_COLUMNS += ("calls", "compiles", "peak over by hand", "measured peak MB", "seed 0", "seed 1", "seed 2")
MINOR_TABLES = (
    "320 calls",
    "64 sequences through",
    "A gradient and its metrics",
    "A whole row-wise Adagrad step, 4,096 bags of 20, a",
    "All 10,000",
    "H100: peak GiB of a textbook",
    "H100: the same, given",
    "InfoNCE on 256",
    "One call that does not",
    "Seconds to trace",
    "The same, with a learning",
    "hard_negatives for",
    "mine_triplets on more",
)
DOCS = Path(__file__).parent.parent / "docs"


def run_suite(name: str) -> list[Table]:
    tables = []
    for table in importlib.import_module(f"benchmarks.{name}").run():
        print(table.markdown(), flush=True)
        tables.append(table)
    return tables


def machine() -> str:
    import jax

    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("jax", "optax"))
    cpu = f"{os.cpu_count()} cores of {names[0] if names else platform.machine()}"
    return f"{cpu}; JAX device {jax.devices()[0].device_kind}; Python {platform.python_version()}, {versions}"


def for_the_manual(tables: list[Table]) -> str:
    shown = (
        Table(x.title, [{name: value for name, value in row.items() if name not in MINOR_COLUMNS} for row in x.rows])
        for x in tables
        if not x.title.startswith(MINOR_TABLES)
    )
    return "\n".join(table.markdown() for table in shown)


def write_docs(results: dict[str, list[Table]]) -> None:
    """Replace what stands between each suite's two markers in the manual."""
    page = DOCS / "benchmarks.md"
    text = page.read_text()
    for name, tables in results.items():
        if (marker := f"<!-- {name} -->\n") not in text:
            continue
        before, _, after = text.split(marker)
        text = before + marker + "\n" + for_the_manual(tables) + "\n" + marker + after
    page.write_text(text)
    from benchmarks import charts

    charts.draw(text, DOCS / "images")


def main() -> None:
    known = [*SUITES, *H100_SUITES, *MODEL_SUITES]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(known)} (default: all but those for an H100)")
    parser.add_argument("--json", type=Path, help="also write the tables to this file")
    parser.add_argument("--docs", action="store_true", help="also rewrite the tables and charts under docs/")
    parser.add_argument("--h100", action="store_true", help="by default, run the suites that compile for an H100")
    parser.add_argument("--tiny", action="store_true", help="run each once at a tiny size, to see that it still works")
    args = parser.parse_args()
    if args.tiny and args.docs:
        parser.error("--tiny measures nothing, so it cannot go with --docs")
    if args.tiny:
        os.environ[TINY] = "1"
    if unknown := set(args.suites) - set(known):
        parser.error(f"unknown suite {', '.join(sorted(unknown))}; choose from {', '.join(known)}")

    results = {}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        print(description := pool.submit(machine).result(), end="\n\n", flush=True)
        for name in args.suites or (H100_SUITES if args.h100 else SUITES):
            results[name] = pool.submit(run_suite, name).result()
    if args.json:
        suites = {name: [dataclasses.asdict(table) for table in tables] for name, tables in results.items()}
        args.json.parent.mkdir(parents=True, exist_ok=True)
        args.json.write_text(json.dumps({"machine": description, "suites": suites}, indent=1))
    if args.docs:
        write_docs(results)
