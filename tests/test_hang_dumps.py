"""`marey hang` on dumps that the installed torch makes through its Flight Recorder hook."""

import pickle

import forked
import pytest
import torch
import torch.distributed as dist

import marey

c10d = torch._C._distributed_c10d
pytestmark = pytest.mark.skipif(not hasattr(c10d, "FlightRecorderHook"), reason="this torch records without the hook")


def dump(**options):
    return pickle.loads(c10d._dump_fr_trace(includeStackTraces=False, **options))


def hang(folder, dumps):
    folder.mkdir()
    for rank, content in enumerate(dumps):
        (folder / f"rank_{rank}").write_bytes(pickle.dumps(content))
    return marey.open(folder).hang().to_dict()


def all_reduces():
    """Dumps after each of two all-reduces, and after a message and a third."""
    dumps = []
    for turn in range(3):
        if turn == 2:
            (dist.send if dist.get_rank() == 0 else dist.recv)(torch.ones(1), 1 - dist.get_rank())
        dist.all_reduce(torch.ones(4))
        dumps.append(dump())
    return dumps


def still_waiting(whole):
    """As a dump of only the active entries would be, had the last call not ended."""
    unfinished = {"state": "scheduled", "retired": False, "time_discovered_completed_ns": None}
    return whole | {"entries": [whole["entries"][-1] | unfinished]}


def idle(whole):
    return whole | {"entries": []}


def test_a_dump_with_no_entries_is_placed_by_its_counter_of_calls(tmp_path):
    first, second = (outcome.value for outcome in forked.run(all_reduces, ranks=2))

    def judge(name, waiting, other):
        found = hang(tmp_path / name, [still_waiting(first[waiting]), idle(second[other])])
        return found["culprits"], found["suspects"], found["collectives"][0]["absent"]

    assert judge("absent", 1, 0) == ([1], [], [1])
    assert judge("finished", 1, 1) == ([], [0], [])
    assert judge("absent before a message", 2, 1) == ([1], [], [1])
    assert judge("a message hides which", 2, 2) == ([], [1], [1])


def on_a_backend_with_no_results(rank):
    class Work(c10d.Work):
        def wait(self, timeout=None):
            return True

    class Plain(c10d.Backend):
        def allreduce(self, tensors, options=None):
            return Work()

        def getBackendName(self):
            return "plain"

    dist.Backend.register_backend("plain", lambda store, rank, size, timeout: Plain(rank, size), devices=["cpu"])
    dist.init_process_group("plain", store=dist.HashStore(), rank=rank, world_size=2)
    dumps = []
    for _ in range(2):
        dist.all_reduce(torch.ones(4))
        dumps.append(dump(backend="plain"))
    return dumps, dump()


def test_entries_that_are_retired_at_their_launch_are_no_hang(tmp_path):
    (first, gloos), (second, _) = (forked.run(on_a_backend_with_no_results, rank).value for rank in range(2))
    assert [(entry["state"], entry["retired"]) for entry in first[1]["entries"]] == [("scheduled", True)] * 2
    healthy = hang(tmp_path / "healthy", [first[1], second[1]])
    assert healthy["verdict"] == "not_hung"
    assert any("only that they were called" in warning for warning in healthy["warnings"])
    assert hang(tmp_path / "behind", [first[1], second[0]])["culprits"] == [1]

    by_default = hang(tmp_path / "the default backend", [gloos, gloos])
    assert (by_default["verdict"], 'backend="nccl2"' in by_default["text"]) == ("inconclusive", True)


def with_gloo_on_the_side():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    dist.all_reduce(torch.ones(4), group=dist.new_group(backend="gloo"))
    return dump()


def test_gloos_dump_of_a_job_on_another_backend_clears_nobody(tmp_path):
    found = hang(tmp_path / "dumps", [forked.run(with_gloo_on_the_side).value])
    assert (found["verdict"], "only the job's Gloo groups" in found["text"]) == ("inconclusive", True)
