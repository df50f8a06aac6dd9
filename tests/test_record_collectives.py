"""Every way to communicate on Gloo leaves rows that the other ranks' rows can be matched with."""

import contextlib
import threading
import time

import pytest
import torch
import torch.distributed as dist
from forked import Job, Training, column, processes, rows, run, wait_until
from torch import nn

import marey

RANKS = 3


def floats(count):
    return torch.ones(count)


def several(count):
    return [floats(count) for _ in range(RANKS)]


def at_root(tensors):
    return tensors if dist.get_rank() == 1 else None


def functional():
    import torch.distributed._functional_collectives as collectives

    return collectives


# A call, and the operation, bytes and peer of its row.
CALLS = {
    "all_reduce": (lambda: dist.all_reduce(floats(5)), "all_reduce", 20, None),
    "in doubles": (lambda: dist.all_reduce(floats(5).double()), "all_reduce", 40, None),
    "sparse": (lambda: dist.all_reduce(floats(5).to_sparse()), "all_reduce", None, None),
    "coalesced": (lambda: dist.all_reduce_coalesced([floats(2), floats(4)]), "all_reduce", 24, None),
    "broadcast": (lambda: dist.broadcast(floats(7), 2), "broadcast", 28, 2),
    "reduce": (lambda: dist.reduce(floats(8), 1), "reduce", 32, 1),
    "all_gather": (lambda: dist.all_gather(several(9), floats(9)), "all_gather", 36, None),
    "into a tensor": (lambda: dist.all_gather_into_tensor(floats(30), floats(10)), "all_gather", 40, None),
    "gather": (lambda: dist.gather(floats(11), at_root(several(11)), 1), "gather", 44, 1),
    "scatter": (lambda: dist.scatter(floats(12), at_root(several(12)), 1), "scatter", 48, 1),
    "reduce_scatter": (lambda: dist.reduce_scatter(floats(2), several(2)), "reduce_scatter", 24, None),
    "from a tensor": (lambda: dist.reduce_scatter_tensor(floats(4), floats(12)), "reduce_scatter", 48, None),
    "all_to_all": (lambda: dist.all_to_all_single(floats(6), floats(6)), "all_to_all", 24, None),
    "barrier": (lambda: dist.barrier(), "barrier", 0, None),
    "monitored": (lambda: dist.monitored_barrier(), "barrier", 0, None),
    "functional": (lambda: functional().all_reduce(floats(13), "sum", dist.group.WORLD) + 1, "all_reduce", 52, None),
    "functional gather": (
        lambda: functional().all_gather_tensor(floats(14), 0, dist.group.WORLD) + 1,
        "all_gather",
        56,
        None,
    ),
}


def call_each(folder, detail):
    with marey.record(folder, detail=detail, full_every=0):
        for call, *_ in CALLS.values():
            call()
            marey.step()


@pytest.fixture(scope="module", params=["full", "light"])
def each_call(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("calls")
    assert [outcome.said for outcome in run(call_each, folder, request.param, ranks=RANKS)] == [[]] * RANKS
    return folder


@pytest.mark.parametrize("name", CALLS)
def test_a_collective_has_its_operation_bytes_peer_and_sequence(each_call, name):
    step = list(CALLS).index(name)
    found = rows(each_call, "collectives", step=step)
    assert sorted(column("rank", found)) == [0, 1, 2]
    for row in found:
        assert (row["op"], row["bytes"], row["peer"], row["sequence"]) == (*CALLS[name][1:], step)
        assert row["start_ns"] >= row["launch_ns"]
        assert row["duration_ns"] > 0
        assert processes(each_call)[row["rank"]]["groups"][row["group_name"]]["ranks"] == [0, 1, 2]


def talk_in_subgroup(folder):
    with marey.record(folder):
        group = dist.new_group([1, 2])
        if dist.get_rank() == 1:
            dist.send(floats(1), 2, group)
            dist.broadcast(floats(2), 2, group)
            dist.isend(floats(3), 2, group).wait()
            dist.send(floats(4), 2, group, tag=7)
            dist.recv(floats(5), 2, group)
        elif dist.get_rank() == 2:
            dist.recv(floats(1), 1, group)
            dist.broadcast(floats(2), 2, group)
            dist.irecv(floats(3), 1, group).wait()
            dist.recv(floats(4), 1, group, tag=7)
            dist.send(floats(5), 1, group)
        dist.barrier()


def test_a_subgroup_has_its_own_count_and_names_peers_by_global_rank(tmp_path):
    run(talk_in_subgroup, tmp_path, ranks=3)
    one, two = (rows(tmp_path, "collectives", rank=rank) for rank in (1, 2))
    assert column("op", one) == ["send", "broadcast", "send", "send", "recv", "barrier"]
    assert column("op", two) == ["recv", "broadcast", "recv", "recv", "send", "barrier"]
    assert (column("peer", one), column("peer", two)) == ([2, 2, 2, 2, 2, None], [1, 2, 1, 1, 1, None])
    for found in one, two:
        assert column("sequence", found) == [0, 0, 1, 0, 0, 0]
        assert column("bytes", found) == [4, 8, 12, 16, 20, 0]
        assert all(column("duration_ns", found))
    assert column("group_name", one) == column("group_name", two)
    assert processes(tmp_path)[1]["groups"][one[0]["group_name"]]["ranks"] == [1, 2]


def queue_up(folder):
    with marey.record(folder):
        if dist.get_rank() == 1:
            dist.recv(floats(1), 0)
        works = [dist.all_reduce(floats(size), async_op=True) for size in range(1, 7)]
        if dist.get_rank() == 0:
            dist.send(floats(1), 1)
        for work in works:
            work.wait()


def test_a_queued_collective_starts_when_a_worker_takes_it_and_ends_after_its_peer_came(tmp_path):
    run(queue_up, tmp_path, ranks=2)
    early, late = (rows(tmp_path, "collectives", rank=rank, op="all_reduce") for rank in (0, 1))
    assert column("bytes", early) == [4, 8, 12, 16, 20, 24]
    for ours, theirs in zip(early, late, strict=True):
        assert ours["start_ns"] + ours["duration_ns"] > theirs["launch_ns"]
    # Gloo has two workers.
    assert min(column("start_ns", early[2:])) > late[0]["launch_ns"]


def data_parallel():
    training = Training(nn.parallel.DistributedDataParallel)
    return lambda: training.steps(1)


def fully_sharded():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    training = Training(lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (2,))))
    return lambda: training.steps(1)


def tensor_parallel():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    training = Training(lambda model: parallelize_module(model, init_device_mesh("cpu", (2,)), plan))
    return lambda: training.steps(1)


def pipeline():
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    training, inputs, losses = Training(), torch.randn(4, 4), []
    stage = PipelineStage(training.model, dist.get_rank(), 2, torch.device("cpu"))
    schedule = Schedule1F1B(stage, 2, nn.functional.mse_loss)

    def step():
        schedule.step(inputs) if stage.is_first else schedule.step(target=inputs, losses=losses)
        training.optimizer.step()
        return [loss.item() for loss in losses]

    return step


def train_in_parallel(build, folder):
    results = []
    for recording in contextlib.nullcontext(), marey.record(folder):
        torch.manual_seed(0)
        with recording:
            step = build()
            results.append([step() for _ in range(4)])
    return results


GRADIENT_BYTES = 4 * (4 * 8 + 8 + 8 * 4 + 4)


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (data_parallel, [("all_reduce", GRADIENT_BYTES)]),
        (fully_sharded, [("all_gather", GRADIENT_BYTES // 2), ("reduce_scatter", GRADIENT_BYTES)]),
        (tensor_parallel, [("all_reduce", 32)]),
        (pipeline, [("recv", 32), ("recv", 32), ("send", 32), ("send", 32)]),
    ],
)
def test_parallel_training_is_recorded_and_computes_the_same(tmp_path, build, expected):
    for rank, outcome in enumerate(run(train_in_parallel, build, tmp_path, ranks=2)):
        assert outcome.value[0] == outcome.value[1]
        assert outcome.said == []
        assert column("step", rows(tmp_path, "steps", rank=rank)) == [0, 1, 2, 3]
        assert sorted((row["op"], row["bytes"]) for row in rows(tmp_path, "collectives", rank=rank, step=3)) == expected
    assert all(column("duration_ns", rows(tmp_path, "collectives")))
    mirror = {"send": "recv", "recv": "send"}
    zero, one = (rows(tmp_path, "collectives", rank=rank) for rank in (0, 1))
    assert sorted((row["group_name"], row["op"], row["sequence"]) for row in zero) == sorted(
        (row["group_name"], mirror.get(row["op"], row["op"]), row["sequence"]) for row in one
    )


def hang(folder):
    with marey.record(folder, detail="light"):
        dist.barrier()
        if dist.get_rank() == 0:
            dist.all_reduce(floats(3))
        time.sleep(600)


def test_an_unfinished_collective_is_on_disk_while_the_job_hangs(tmp_path):
    with Job(hang, tmp_path, ranks=2):
        wait_until(lambda: sorted(column("rank", processes(tmp_path))) == [0, 1])
        wait_until(lambda: [row for row in rows(tmp_path, "collectives", op="all_reduce") if row["start_ns"]])
    assert marey.check(tmp_path, repair=True)["valid"]
    [row] = rows(tmp_path, "collectives", op="all_reduce")
    assert (row["rank"], row["sequence"], row["bytes"], row["duration_ns"]) == (0, 1, 12, None)


def fail(folder):
    errors = []
    for recording in contextlib.nullcontext(), marey.record(folder):
        with recording:
            try:
                dist.group.WORLD.broadcast(floats(1), 5)
            except Exception as error:
                errors.append((type(error), str(error).splitlines()[0]))
            dist.barrier()
    return errors


def test_a_collective_that_fails_raises_what_it_would_have(tmp_path):
    for outcome in run(fail, tmp_path, ranks=2):
        plain, recorded = outcome.value
        assert plain == recorded


def start_and_stop_beside_a_busy_thread(folder):
    total = floats(1)

    def communicate():
        for _ in range(3000):
            dist.all_reduce(total, dist.ReduceOp.MAX)
            total.add_(1)

    thread = threading.Thread(target=communicate)
    thread.start()
    while thread.is_alive():
        with marey.record(folder):
            time.sleep(0.01)
    return total.item()


def test_recording_starts_and_stops_while_another_thread_communicates(tmp_path):
    assert [outcome.value for outcome in run(start_and_stop_beside_a_busy_thread, tmp_path, ranks=2)] == [3001] * 2
    assert rows(tmp_path, "collectives")


def use_up_the_names(folder):
    with marey.record(folder, detail="light"):
        for index in range(100_100):
            with marey.span(f"name {index}"):
                pass
        dist.barrier()


def test_collectives_keep_their_names_when_annotations_have_used_up_theirs(tmp_path):
    run(use_up_the_names, tmp_path, ranks=1, env={"MAREY_RING_RECORDS": "1000000"})
    [row] = rows(tmp_path, "collectives")
    assert (row["op"], row["duration_ns"] > 0) == ("barrier", True)
    assert "too many different ones" in str(marey.open(tmp_path).warnings)
