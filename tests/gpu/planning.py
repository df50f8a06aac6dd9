"""A layout for one GPU is planned from two blocks and a small batch, and then run with more of both."""

import time

import torch
from workloads import Training

import marey

SIZE = {"width": 2048, "length": 1024}


def larger_model(out):
    small = Training(**SIZE, layers=2, batch=4)
    small.run(3)
    with marey.record(out / "trace", graph=True, batch_size=4):
        small.run(6)
    del small
    asked = {"blocks": 12, "global_batch": 16, "microbatch_size": 16, "checkpointing": False}
    [planned] = marey.layouts(out / "trace", world_size=1, **asked).to_dict()["layouts"]

    large = Training(**SIZE, layers=12, batch=16)
    large.run(3)
    torch.cuda.reset_peak_memory_stats()
    began = time.perf_counter_ns()
    large.run(10)
    ratios = {
        "step": planned["predicted_step_ns"] / ((time.perf_counter_ns() - began) / 10),
        "memory": planned["peak_memory_bytes"] / torch.cuda.max_memory_allocated(),
    }
    assert 0.85 < ratios["step"] < 1.15, ratios
    assert 0.95 < ratios["memory"] < 1.4, ratios
    return ratios
