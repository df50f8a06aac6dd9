"""Layouts against a published sweep on A100s, and how long a large search takes.

    python benches/layouts_on_gpus.py [SWEEP]

SWEEP is a checkout of Aleph-Alpha/NeurIPS-WANT-submission-efficient-parallelization-layouts (CC BY-NC-SA 4.0), the data
of "Efficient Parallelization Layouts for Large-Scale Distributed Model Training" (Hagemann et al., 2023). Reading it
takes openpyxl.

The sweep has no traces, so each model's recording is simulated: two blocks on one GPU, whose kernels reach fixed shares
of its ratings. Those shares and the planner's constants for time were chosen on the 13B model's tables, and the others
are held out. The allowances for gaps in the allocator's memory were chosen on all of them.
"""

import re
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from llama import Llama

import marey

# The width, the heads, the MLP's width and the blocks.
MODELS = {"13B": (5120, 40, 13824, 40), "30B": (6656, 52, 17920, 60), "65B": (8192, 64, 22016, 80)}
FITTED_ON = "13B"
# Each node has eight InfiniBand cards of 200 Gbit/s, and the framework shards its optimizer, runs plain 1F1B and
# gathers its logits.
SET_UP = {"bandwidth": "1600Gbit", "sharding": "optimizer", "chunks": 1, "loss_parallel": False}
# By the sweep's name for its kernels, whether the norm is fused. Its older attention kernels are left out.
KERNELS = {"flash_attention2 + RMS kernel": True, "flash_attention2": False}


def read_runs(path):
    import openpyxl

    _, names, *rows = openpyxl.load_workbook(path, data_only=True).active.values
    runs = [dict(zip(names, row, strict=True)) for row in rows if row[0]]
    return [run for run in runs if run["kernel"] in KERNELS and run["Average Step Time"] != "Other Error"]


def compare_table(path, folder):
    """For each run: its measured step or None if it ran out of memory, and what marey says of that layout."""
    name, is_long = re.search(r"\d+B", path.name)[0], "8k" in path.name
    width, heads, inner, blocks = MODELS[name]
    length, global_batch = (8192, 512) if is_long else (2048, 2048)
    traces = {}
    for kernel, is_fused in KERNELS.items():
        llama = Llama(width, heads, inner, length, vocabulary=128_000, has_fused_norm=is_fused)
        traces[kernel] = marey.open(llama.write(Path(folder, path.stem, str(is_fused))))
    # A layout that does not fit is refused, so each is priced with no limit, and then held against the GPU's.
    capacity = marey.layouts(traces["flash_attention2"], world_size=1).to_dict()["capacity_bytes"]
    pairs = []
    for run in read_runs(path):
        found = marey.layouts(
            traces[run["kernel"]],
            world_size=run["World Size"],
            blocks=blocks,
            global_batch=global_batch,
            tensor=run["model_parallel_size"],
            pipeline=run["pipe_parallel_size"],
            microbatch_size=run["micro_batch_size"],
            checkpointing=run["activation_checkpointing_type"] != "disabled",
            sequence_parallel=bool(run.get("sequence_parallel")),
            memory="100TB",
            **SET_UP,
        ).to_dict()["layouts"][0]
        found["fits"] = found["peak_memory_bytes"] <= capacity
        step = run["Average Step Time"]
        pairs.append((None if step == "OOM Error" else float(step) * 1e9, found))
    return name, pairs


def published(sweep, folder):
    by_part, regrets = defaultdict(list), defaultdict(list)
    print(f"{'table':58} runs  error  chosen over best")
    for path in sorted(sweep.glob("data/**/*.xlsx")):
        name, pairs = compare_table(path, folder)
        part = "fitted" if name == FITTED_ON else "held out"
        by_part[part] += pairs
        ran = [(step, found) for step, found in pairs if step]
        step, _ = min((pair for pair in pairs if pair[1]["fits"]), key=lambda pair: pair[1]["predicted_step_ns"])
        regret = step / min(step for step, _ in ran) - 1 if step else float("inf")
        regrets[part].append(regret)
        print(f"{path.stem:58} {len(ran):4} {mean_error(ran):6.1%}  {f'{regret:+.1%}' if step else 'out of memory'}")
    for part, pairs in by_part.items():
        ran = [(step, found) for step, found in pairs if step]
        held = statistics.mean(found["low_step_ns"] <= step <= found["high_step_ns"] for step, found in ran)
        failed = [found for step, found in pairs if not step]
        print(
            f"{part}: {len(ran)} runs, error {mean_error(ran):.1%}, interval held {held:.0%}; "
            f"said to fit: {sum(found['fits'] for _, found in ran)} of those, "
            f"and {sum(found['fits'] for found in failed)} of the {len(failed)} that ran out of memory"
        )
    ran = [pair for pair in by_part["held out"] if pair[0]]
    return mean_error(ran) <= 0.12 and max(regrets["held out"]) <= 0.05


def mean_error(pairs):
    return statistics.mean(abs(found["predicted_step_ns"] / step - 1) for step, found in pairs)


def search_speed(folder):
    trace, seconds = (
        marey.open(Llama(8192, 64, 28672, 4096, key_heads=8).write(Path(folder, "large"))),
        defaultdict(list),
    )
    options = {"world_size": 1024, "blocks": 80, "global_batch": 4096, "bandwidth": "1600Gbit"}
    for _ in range(3):
        for name, ask in ("search", lambda: marey.layouts(trace, **options)), ("analyze", trace.analyze):
            began = time.perf_counter()
            ask()
            seconds[name].append(time.perf_counter() - began)
    search, analyze = (statistics.median(seconds[name]) for name in ("search", "analyze"))
    print(f"1,024 GPUs and 80 blocks take {search:.2f} s (target 10), {search / analyze:.0f} times an analysis's time")
    return search < 10


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not all([search_speed(scratch), len(sys.argv) < 2 or published(Path(sys.argv[1]), scratch)]))
