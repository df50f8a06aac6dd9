"""Memory on one GPU, against the allocator's own statistics. Each scenario takes a folder, and asserts."""

import contextlib
import functools

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import marey

GIB = 1 << 30


class Job:
    def __init__(self, batch=16):
        layers = (nn.TransformerEncoderLayer(512, 8, 2048, dropout=0, batch_first=True) for _ in range(6))
        self.model = nn.Sequential(*layers).cuda()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)
        self.batch = batch

    def step(self):
        outputs = self.model(torch.randn(self.batch, 512, 512, device="cuda"))
        outputs.square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return outputs.detach()


def only_rank(folder):
    [rank] = marey.open(folder).memory().to_dict()["ranks"]
    return rank


def peak_of(job, folder):
    """As marey tracked it, which must be the allocator's own."""
    torch.cuda.reset_peak_memory_stats()
    with marey.record(folder):
        for _ in range(4):
            job.step()
    rank = only_rank(folder)
    held = {part["category"]: part["bytes"] for part in rank["at_peak"]}
    assert "untracked" not in held, held
    assert abs(rank["peak_bytes"] / torch.cuda.max_memory_allocated() - 1) < 0.05
    assert abs(held["parameters"] / sum(parameter.nbytes for parameter in job.model.parameters()) - 1) < 0.02
    assert rank["by_line"][0]["file"] == "memory.py", rank["by_line"]
    return rank


def peak_and_savings(out):
    job = Job()
    plain = peak_of(job, out / "plain")
    job.batch //= 2
    reruns = {"halve_batch": peak_of(job, out / "halved")}
    job.batch *= 2
    for layer in job.model:
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
    reruns["checkpoint"] = peak_of(job, out / "checkpointed")
    predicted = {saving["kind"]: saving["saved_bytes"] for saving in plain["savings"]}
    errors = {kind: predicted[kind] / (plain["peak_bytes"] - rank["peak_bytes"]) - 1 for kind, rank in reruns.items()}
    assert max(map(abs, errors.values())) < 0.1, errors
    return errors


def leak(out):
    job, history = Job(batch=2), []
    with marey.record(out / "trace"):
        for _ in range(40):
            history.append(job.step().clone())
    rank = only_rank(out / "trace")
    assert abs(rank["growth_bytes_per_step"] / history[0].nbytes - 1) < 0.1
    assert rank["growing"][0]["name"] == "leak"


def failure_of(folder, work):
    with marey.record(folder), contextlib.suppress(torch.OutOfMemoryError):
        work()
        raise AssertionError("the memory did not run out")
    assert str(marey.open(folder).analyze()).startswith("Out of memory")
    return only_rank(folder)["out_of_memory"]


def allow_only(limit):
    """Other scenarios share the GPU."""
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.get_device_properties(0).total_memory)


def full_device(out):
    allow_only(4 * GIB)
    failure = failure_of(out / "trace", Job(batch=128).step)
    assert (failure["cause"], failure["held"][0]["category"]) == ("capped", "activations"), failure
    assert failure["where"][0]["name"].endswith("step")


def fragmented_device(out):
    def fragment():
        pins = []
        for _ in range(4):
            # Each pin splits a segment of its own, and keeps the rest of it from going back to the driver.
            torch.empty(GIB * 9 // 10, dtype=torch.uint8, device="cuda")
            pins += [torch.empty(GIB // 4, dtype=torch.uint8, device="cuda")]
        torch.empty(GIB, dtype=torch.uint8, device="cuda")

    allow_only(4 * GIB)
    assert failure_of(out / "trace", fragment)["cause"] == "fragmented"
