"""A group whose members change in place, through torch's `_reconfigure`."""

import pickle

import forked
import pytest
import torch
import torch.distributed as dist

import marey

pytestmark = pytest.mark.skipif(not hasattr(dist, "_reconfigure"), reason="this torch cannot reconfigure a group")


def shrinking(folder):
    rank, store = dist.get_rank(), dist.FileStore(str(folder / "store"), 3)
    dist.barrier()
    dist.destroy_process_group()
    untouched = vars(dist.ProcessGroup)["reconfigure"]
    with marey.record(folder / "trace"):
        dist.init_process_group("gloo", store=store, rank=rank, world_size=3, enable_reconfigure=True)
        for uuid, members in (1, [0, 1, 2]), (2, [2, 0]):
            if rank in members:
                store.set(f"handle {uuid} {rank}", dist._get_reconfigure_handle())
                dist._reconfigure(uuid, [store.get(f"handle {uuid} {other}").decode() for other in members]).wait()
                dist.broadcast(torch.ones(1), group_src=0)
                dist.all_reduce(torch.ones(1))
        marey.step()
    assert vars(dist.ProcessGroup)["reconfigure"] is untouched
    return pickle.loads(torch._C._distributed_c10d._dump_fr_trace(includeStackTraces=False))


def test_a_reconfigured_group_is_a_new_group_with_its_own_members(tmp_path):
    dumps = [outcome.value for outcome in forked.run(shrinking, tmp_path, ranks=3)]
    groups = forked.processes(tmp_path / "trace")[2]["groups"]
    assert (groups["0#1"]["ranks"], groups["0#2"]["ranks"]) == ([0, 1, 2], [2, 0])
    broadcasts = forked.rows(tmp_path / "trace", "collectives", op="broadcast")
    found = sorted((row["group_name"], row["rank"], row["sequence"], row["peer"]) for row in broadcasts)
    assert found == [("0#1", 0, 0, 0), ("0#1", 1, 0, 0), ("0#1", 2, 0, 0), ("0#2", 0, 0, 2), ("0#2", 2, 0, 2)]

    # The Flight Recorder counts from 1 again, and lists only the new members.
    (tmp_path / "rank_2").write_bytes(pickle.dumps(dumps[2]))
    rows = forked.rows(tmp_path / "rank_2", "collectives")
    assert [(row["op"], row["sequence"]) for row in rows] == [("broadcast", 1), ("all_reduce", 2)]
