"""One mistake for each rule about GPUs. Each is recorded, fixed as marey says, and recorded again."""

import time

import torch
from torch import nn
from workloads import Block, Training

import marey

STEPS = 30


def measure(step, folder):
    """The mean step in nanoseconds, and the bottlenecks by kind."""
    for _ in range(5):
        step()
    torch.cuda.synchronize()
    with marey.record(folder):
        began = time.perf_counter_ns()
        for _ in range(STEPS):
            step()
            marey.step()
        torch.cuda.synchronize()
        step_ns = (time.perf_counter_ns() - began) / STEPS
    return step_ns, {found["kind"]: found for found in marey.open(folder).analyze().to_dict()["bottlenecks"]}


def judge(kind, make_step, out):
    """`make_step(is_fixed)` gives a function that trains one step."""
    slow_ns, before = measure(make_step(False), out / "mistaken")
    fast_ns, after = measure(make_step(True), out / "fixed")
    assert kind in before, f"found only {list(before)}"
    most, least = before[kind]["gain_ns"], before[kind]["least_gain_ns"] or 0
    figures = {"first": next(iter(before)), "least_ns": least, "most_ns": most, "real_ns": slow_ns - fast_ns}
    assert slow_ns > fast_ns, figures
    assert 0.8 * least <= slow_ns - fast_ns <= 1.2 * most, figures
    assert kind not in after or after[kind]["gain_ns"] < most / 4, f"it is still said to gain {after[kind]['gain_ns']}"
    return figures


def stepping(model, make_inputs, **options):
    optimizer = torch.optim.AdamW(model.parameters(), **({"fused": True} | options))

    def step():
        loss = model(make_inputs()).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def layers(width, depth, dtype=torch.bfloat16):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(depth))).to("cuda", dtype)


def precision(out):
    def make_step(is_fixed):
        torch.set_float32_matmul_precision("high" if is_fixed else "highest")
        inputs = torch.randn(8192, 2048, device="cuda")
        return stepping(layers(2048, 8, torch.float32), lambda: inputs)

    return judge("full_precision", make_step, out)


class PlainAttention(Block):
    def forward(self, x):
        query, key, value = self.attention(self.norm(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        weights = (query @ key.mT / 8).softmax(-1)
        return x + (weights @ value).transpose(1, 2).flatten(2)


class FusedAttention(Block):
    def forward(self, x):
        heads = self.attention(self.norm(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        return x + nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)


def attention(out):
    def make_step(is_fixed):
        blocks = [(FusedAttention if is_fixed else PlainAttention)(1024) for _ in range(4)]
        inputs = torch.randn(8, 2048, 1024, device="cuda", dtype=torch.bfloat16)
        return stepping(nn.Sequential(*blocks).to("cuda", torch.bfloat16), lambda: inputs)

    return judge("unfused_attention", make_step, out)


def layout(out):
    def make_step(is_fixed):
        form = {"memory_format": torch.channels_last if is_fixed else torch.contiguous_format}
        model = nn.Sequential(*(nn.Conv2d(128, 128, 3, padding=1, bias=False) for _ in range(12)))
        images = torch.randn(128, 128, 56, 56).to("cuda", torch.float16, **form)
        return stepping(model.to("cuda", torch.float16, **form), lambda: images)

    return judge("layout_conversion", make_step, out)


def pinned_copies(out):
    def make_step(is_fixed):
        batch = torch.randn(16384, 4096, dtype=torch.bfloat16, pin_memory=is_fixed)
        return stepping(layers(4096, 4), lambda: batch.to("cuda", non_blocking=is_fixed))

    return judge("blocking_copies", make_step, out)


def reading_loss(out):
    def make_step(is_fixed):
        inputs = torch.randn(16384, 4096, device="cuda", dtype=torch.bfloat16)
        train = stepping(layers(4096, 8), lambda: inputs)

        def step():
            loss = train()
            if not is_fixed:
                loss.item()
            # Work of the host's that a busy GPU would hide.
            sum(range(400_000))

        return step

    return judge("synchronisation", make_step, out)


def fused_optimizer(out):
    def make_step(is_fixed):
        inputs = torch.randn(64, 1024, device="cuda", dtype=torch.bfloat16)
        return stepping(layers(1024, 64), lambda: inputs, fused=is_fixed, foreach=False)

    return judge("unfused_optimizer", make_step, out)


def cuda_graphs(out):
    def make_step(is_fixed):
        training = Training(layers=8)
        training.warm_up_aside()
        return training.capture().replay if is_fixed else training.step

    return judge("host_bound", make_step, out)
