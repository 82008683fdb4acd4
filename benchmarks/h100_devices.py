"""Bytes a device for a model of 7 billion parameters, compiled for eight H100s and never run."""

from collections.abc import Iterator

from benchmarks import h100_target, layouts, transformer
from benchmarks.harness import Row, Table, peak_bytes, sized


def run() -> Iterator[Table]:
    h100_target.prepare(h100_target.NO_REMAT)
    params, rows = transformer.shapes(sized(34, 1), sized(4096, 512)), dict[str, Row]()
    for name, layout in list(layouts.LAYOUTS.items())[sized(0, 3) :]:
        mesh = h100_target.mesh_of(layout.sizes(8))
        for way, step, calls in layouts.ways(layout, mesh.shape["data"], 1, transformer.mean_loss):
            # To hoist the all-reduce out of this loop, XLA makes a gradient of zeros in the host's memory: 28 GB.
            if (name, way) == ("data parallel", "make_step"):
                continue
            compiled = layouts.compile_step(step, layout, mesh, params, 64 // calls, sized(2048, 8))
            rows.setdefault(way, {"": way})[name] = peak_bytes(compiled) / 1e9
    size = transformer.size(params) / 1e9
    yield Table(f"Eight H100s: peak GB a device, {size:.1f}B parameters, 64 sequences of 2,048", list(rows.values()))
