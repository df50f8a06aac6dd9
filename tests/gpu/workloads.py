"""The training that the GPU scenarios record, and ways to read back what marey and torch.profiler saw."""

import json
from collections import Counter
from pathlib import Path

import pyarrow.parquet
import torch

import marey


class Block(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = torch.nn.LayerNorm(width)
        self.attention = torch.nn.Linear(width, 3 * width)
        self.up = torch.nn.Linear(width, 4 * width)
        self.down = torch.nn.Linear(4 * width, width)

    def forward(self, x):
        heads = self.attention(self.norm(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        return x + self.down(torch.nn.functional.gelu(self.up(x)))


class Training:
    def __init__(self, width=256, layers=2, batch=4, length=128, wrap=lambda model: model):
        torch.manual_seed(0)
        blocks = torch.nn.Sequential(*(Block(width) for _ in range(layers)))
        self.model = wrap(blocks.to("cuda", torch.bfloat16))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True, capturable=True)
        self.inputs = torch.randn(batch, length, width, device="cuda", dtype=torch.bfloat16)

    def step(self):
        self.optimizer.zero_grad()
        self.model(self.inputs).float().square().mean().backward()
        self.optimizer.step()

    def run(self, steps):
        for _ in range(steps):
            self.step()
        torch.cuda.synchronize()

    def warm_up_aside(self, steps=3):
        """A graph can capture only what has run on a side stream before."""
        with torch.cuda.stream(torch.cuda.Stream()):
            self.run(steps)

    def capture(self):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.step()
        return graph


def rows(trace, table, **equal):
    """Straight from the Parquet files, in order of time."""
    parts = sorted(Path(trace, table).glob("*.parquet"))
    found = [row for part in parts for row in pyarrow.parquet.read_table(part).to_pylist()]
    kept = [row for row in found if all(row[column] == value for column, value in equal.items())]
    return sorted(kept, key=lambda row: row["start_ns"] or 0)


def warnings_of(trace):
    report = marey.check(trace)
    assert report["valid"], report["problems"]
    return report["warnings"]


def kernels_per_step(trace):
    return Counter(row["step"] for row in rows(trace, "kernels", kind="kernel"))


def profile_with_torch(work, folder):
    """torch.profiler's kernels, in order, each with the operator that it was tied to."""
    with torch.profiler.profile() as profiler:
        work()
    path = Path(folder, "kineto.json")
    profiler.export_chrome_trace(str(path))
    events = json.loads(path.read_text())["traceEvents"]
    path.unlink()
    operators = {e["args"].get("External id"): e["name"] for e in events if e.get("cat") == "cpu_op"}
    kernels = sorted((e for e in events if e.get("cat") == "kernel"), key=lambda e: e["ts"])
    return [
        {
            "name": e["name"],
            "duration_ns": e["dur"] * 1000,
            "operator": operators.get(e["args"].get("External id")),
            "grid": str(e["args"]["grid"]).replace(" ", ""),
            "block": str(e["args"]["block"]).replace(" ", ""),
            "registers": e["args"]["registers per thread"],
            "shared_bytes": e["args"]["shared memory"],
        }
        for e in kernels
    ]


def assert_same(ours, theirs, *columns):
    ours, theirs = (Counter(tuple(row[column] for column in columns) for row in side) for side in (ours, theirs))
    assert ours, "no kernels"
    assert ours == theirs, (
        f"only ours: {list((ours - theirs).items())[:4]}; only theirs: {list((theirs - ours).items())[:4]}"
    )
