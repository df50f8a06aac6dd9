"""Checks marey on a real GPU: python tests/gpu/run.py OUT [SCENARIO...]

It needs only marey's wheel and torch. Each scenario runs in a process of its own, and leaves in OUT its log, its
traces and its tape of raw CUPTI buffers. OUT/results.json has the figures.
"""

import importlib
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# Those that compare times have the GPU to themselves.
ALONE = {
    "one_process": ["eager", "compiled", "graph", "light", "detaching", "killed", "stuck_kernel"],
    "advice": [
        "precision",
        "attention",
        "layout",
        "pinned_copies",
        "reading_loss",
        "fused_optimizer",
        "cuda_graphs",
    ],
    "planning": ["larger_model"],
    "overhead": ["overhead_when_bound_by_the_gpu", "overhead_when_bound_by_launches"],
}
TOGETHER = {
    "one_process": ["streams", "takeover", "graph_after_lending", "other_client", "restart", "fork_and_exit"],
    "injected": ["program_without_torch"],
    "memory": ["peak_and_savings", "leak", "full_device", "fragmented_device"],
    "two_ranks": ["nccl", "nccl_without_plugin", "nccl_ddp_light", "nccl_graph"],
}
LIMIT_S, OVERHEAD_LIMIT_S = 100, 3000


def run_scenario(module, name, out):
    folder = out / name
    folder.mkdir(parents=True)
    tape = {} if module in ("advice", "memory", "overhead", "planning") else {"MAREY_TAPE": str(folder)}
    command = [sys.executable, "-X", "faulthandler", __file__, "--inside", module, name, folder]
    began = time.monotonic()
    with (folder / "log.txt").open("w") as log:
        process = subprocess.Popen(command, env=os.environ | tape, stdout=log, stderr=log, start_new_session=True)
        try:
            process.wait(OVERHEAD_LIMIT_S if module == "overhead" else LIMIT_S)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
    passed = process.wait() == 0
    figures = json.loads((folder / "figures.json").read_text()) if passed else None
    detail = json.dumps(figures or "") if passed else "\n" + (folder / "log.txt").read_text()[-900:]
    print(f"{name}: {'passed' if passed else 'FAILED'} in {time.monotonic() - began:.0f} s {detail}", flush=True)
    return name, {"passed": passed, "figures": figures}


def main(out, *chosen):
    out = Path(out).resolve()
    results = {}
    for scenarios, at_once in (TOGETHER, max(1, os.cpu_count() // 2)), (ALONE, 1):
        asked = [(module, name) for module, names in scenarios.items() for name in names if name in (chosen or names)]
        with ThreadPoolExecutor(at_once) as pool:
            results.update(pool.map(lambda scenario: run_scenario(*scenario, out), asked))
    if not results or set(chosen) - set(results):
        sys.exit(f"no such scenario: {', '.join(sorted(set(chosen) - set(results)))}")
    (out / "results.json").write_text(json.dumps(results, indent=2))
    failed = sum(not result["passed"] for result in results.values())
    print(f"{len(results) - failed} passed, {failed} failed")
    sys.exit(failed > 0)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--inside", module, name, folder]:
            figures = getattr(importlib.import_module(module), name)(Path(folder))
            Path(folder, "figures.json").write_text(json.dumps(figures))
        case [out, *chosen] if not out.startswith("-"):
            main(out, *chosen)
        case _:
            sys.exit(__doc__)
