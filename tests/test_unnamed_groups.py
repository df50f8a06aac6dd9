"""A job with tensor, pipeline and data parallelism, as a torch.profiler that names no process group writes it."""

import json
import random
from collections import defaultdict

import pytest

import marey

TENSOR, DATA, MICROBATCHES, LAYERS = 2, 2, 5, 3
WIDTH = TENSOR * DATA
STREAMS = {"compute": 7, "tensor": 20, "pipeline": 24, "data": 28, "world": 32}


def event(category, name, start, length, thread=1, **args):
    return {"ph": "X", "cat": category, "name": name, "pid": 1, "tid": thread, "ts": start, "dur": length, "args": args}


def members(group, rank, ranks):
    in_tensor, in_data = rank - rank % TENSOR, rank - rank % WIDTH + rank % TENSOR
    return {
        "tensor": range(in_tensor, in_tensor + TENSOR),
        "data": range(in_data, in_data + WIDTH, TENSOR),
        "world": range(ranks),
    }[group]


def program(rank, stages, slow):
    """Megatron's 1F1B. Each action is a group and what is done in it; a pipeline's is a batch of messages."""
    stage, actions = rank // WIDTH, []

    def compute(micros):
        for _ in range(LAYERS):
            actions.extend([("compute", micros * (1.5 if rank == slow else 1)), ("tensor", 4096)])

    def exchange(direction, *ops):
        if 0 <= stage + direction < stages and ops:
            actions.append(("pipeline", [(op, rank + direction * WIDTH) for op in ops]))

    warm_up = stages - 1 - stage
    for _ in range(warm_up):
        exchange(-1, "recv"), compute(2000), exchange(1, "send")
    exchange(-1, "recv")
    for left in reversed(range(MICROBATCHES - warm_up)):
        compute(2000), exchange(1, "send", "recv"), compute(4000), exchange(-1, "send", *["recv"] * bool(left))
    for _ in range(warm_up):
        exchange(1, "recv"), compute(4000), exchange(-1, "send")
    return [*actions, ("data", 65536), ("world", 1)]


def simulate(programs):
    """The start and the end of each action's kernel, in microseconds."""
    noise, ranks = random.Random(0), len(programs)
    times, arrivals, counts = [[] for _ in programs], defaultdict(dict), [defaultdict(int) for _ in programs]
    while any(len(own) < len(actions) for own, actions in zip(times, programs, strict=True)):
        for rank, actions in enumerate(programs):
            if len(times[rank]) == len(actions):
                continue
            (group, what), start = actions[len(times[rank])], times[rank][-1][1] + 2 if times[rank] else 100
            if group == "compute":
                times[rank].append((start, start + what * noise.uniform(0.97, 1.03)))
                continue
            if group == "pipeline":
                channels = [(("message", *((rank, peer) if op == "send" else (peer, rank))), 2) for op, peer in what]
            else:
                channels = [((group, members(group, rank, ranks)[0]), len(members(group, rank, ranks)))]
            met = [(arrivals[channel, counts[rank][channel]], size) for channel, size in channels]
            for arrived, _ in met:
                arrived[rank] = start
            if all(len(arrived) == size for arrived, size in met):
                times[rank].append((start, max(max(it.values()) for it, _ in met) + noise.uniform(300, 320)))
                for channel, _ in channels:
                    counts[rank][channel] += 1
    return times


def profile(rank, ranks, actions, times, clock, has_shapes):
    events, sequences = [], defaultdict(int)

    def add(category, name, start, length, values=None, **args):
        args |= {"Concrete Inputs": list(map(str, values))} if values and has_shapes else {}
        events.append(event(category, name, clock + start, length, **args))

    for index, ((group, what), (start, end)) in enumerate(zip(actions, times, strict=True)):
        at, kernel = 20 * index, "gemm"
        if group == "compute":
            add("cpu_op", "aten::mm", at, 18, **({"Input Dims": [[64, 64], [64, 64]]} if has_shapes else {}))
        elif group == "pipeline":
            kernel = "ncclDevKernel_SendRecv"
            for offset, (op, peer) in enumerate(what):
                add("cpu_op", f"c10d::{op}", at + 5 * offset, 4, ["", "", peer // WIDTH, 0])
                add("user_annotation", f"nccl:{op}", at + 5 * offset + 1, 2)
        else:
            kernel, place = "ncclDevKernel_AllReduce", members(group, rank, ranks).index(rank)
            sequences[group] += 1
            shapes = {"Input Dims": [[what]], "Input type": ["float"]} if has_shapes else {}
            add("cpu_op", "record_param_comms", at, 18, ["", sequences[group], STREAMS[group] * 977 + rank, place, ""])
            add("user_annotation", "nccl:all_reduce", at + 1, 16, **shapes)
        add("cuda_runtime", "cudaLaunchKernel", at + 12, 3, correlation=index + 1)
        add("kernel", kernel, start, end - start, device=0, stream=STREAMS[group], correlation=index + 1)
    add("cuda_runtime", "cudaDeviceSynchronize", at + 20, end - at, correlation=len(actions) + 1)
    add("user_annotation", "ProfilerStep#9", 0, end + 30)
    return {"distributedInfo": {"backend": "nccl", "rank": rank, "world_size": ranks}, "traceEvents": events}


def write_job(folder, stages, slow=None, has_shapes=True):
    """Each stage is on a host of its own, whose clock is 70 ms ahead of the last one's."""
    ranks = stages * WIDTH
    programs = [program(rank, stages, slow) for rank in range(ranks)]
    for rank, (actions, times) in enumerate(zip(programs, simulate(programs), strict=True)):
        content = profile(rank, ranks, actions, times, 10**9 + rank // WIDTH * 70_000, has_shapes)
        (folder / f"rank{rank}.json").write_text(json.dumps(content))
    return marey.open(folder)


@pytest.mark.parametrize(("stages", "has_shapes"), [(2, True), (4, True), (2, False)])
def test_every_communication_is_matched_and_the_slow_gpu_is_named(tmp_path, stages, has_shapes):
    result = write_job(tmp_path, stages, slow=5, has_shapes=has_shapes).analyze().to_dict()
    assert [it["text"] for it in result["warning_details"] if it["kind"] != "few_steps"] == []
    offsets = [round(rank["clock_offset_ns"] / 1e6) for rank in result["ranks"]]
    assert offsets == [rank // WIDTH * 70 for rank in range(stages * WIDTH)]
    assert result["findings"][0]["ranks"] == [5]
    assert "unmatched" not in [part["kind"] for part in result["path"]]


def test_the_waiting_of_a_pipeline_is_a_bubble_and_not_transfer(tmp_path):
    result = write_job(tmp_path, 4).analyze().to_dict()
    sizes = [(kind["op"], kind["bytes"], kind["group_size"]) for kind in result["collectives"]]
    assert sorted(set(sizes), key=str) == sorted(
        [("all_reduce", 4 * 4096, 2), ("all_reduce", 4 * 65536, 2), ("all_reduce", 4, 16), ("send", None, 2)], key=str
    )
    assert all(290_000 <= kind["transfer_ns"] <= 330_000 for kind in result["collectives"] if kind["op"] != "send")
    assert result["bottlenecks"][0]["kind"] == "pipeline_bubble"


def test_events_of_an_unknown_accelerator_rule_out_a_verdict(tmp_path):
    def verdict(category, **args):
        events = [event("cpu_op", "aten::mm", 10, 500), event(category, "matmul", 20, 400, thread=3, **args)]
        (tmp_path / "trace.json").write_text(json.dumps({"traceEvents": events}))
        result = marey.open(tmp_path / "trace.json").analyze().to_dict()
        return result["verdict"], {it["kind"] for it in result["warning_details"]}

    assert verdict("mtia_ccp_events") == verdict("chip_work", stream=3) == ("inconclusive", {"unseen_device_work"})
    assert verdict("input_log") == ("healthy", set())
