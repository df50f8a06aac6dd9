"""NCCL between two ranks. With one GPU they share it, and NCCL, told that they are two hosts, talks over loopback."""

import os
from collections import Counter

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from workloads import Training, rows, warnings_of

import marey

COUNT = 1024


def on_two_ranks(work, out, **options):
    torch.multiprocessing.spawn(run_rank, (work, out, options), nprocs=2)
    found = [sorted(rows(out / "trace", "collectives", rank=rank), key=lambda row: row["launch_id"]) for rank in (0, 1)]
    for rank, collectives in enumerate(found):
        kernels = {(row["correlation"], row["start_ns"]): row for row in rows(out / "trace", "kernels", rank=rank)}
        for row in collectives:
            kernel = kernels.get((row["correlation"], row["start_ns"]))
            assert kernel, f"no kernel for {row}"
            assert kernel["name"].startswith("nccl")
            assert (kernel["duration_ns"], kernel["step"]) == (row["duration_ns"], row["step"])
        carriers = {(row["correlation"], row["start_ns"]) for row in collectives}
        assert carriers == {key for key, row in kernels.items() if row["name"].startswith("nccl")}
    reductions = ([row for row in collectives if row["op"] == "all_reduce"] for collectives in found)
    for ours, theirs in zip(*reductions, strict=True):
        assert [ours[key] for key in ("sequence", "bytes", "communicator")] == [
            theirs[key] for key in ("sequence", "bytes", "communicator")
        ]
        assert max(ours["start_ns"], theirs["start_ns"]) < min(
            row["start_ns"] + row["duration_ns"] for row in (ours, theirs)
        )
    return found


def run_rank(rank, work, out, options):
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_RAS_ENABLE="0", RANK=str(rank), WORLD_SIZE="2")
    if torch.cuda.device_count() < 2:
        os.environ["NCCL_HOSTID"] = f"rank-{rank}"
    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)

    def join():
        dist.init_process_group("nccl", f"file://{out}/rendezvous", rank=rank, world_size=2, device_id=device)

    joins_early = options.pop("joins_early", False)
    if joins_early:
        join()
    with marey.record(out / "trace", **options):
        if not joins_early:
            join()
        work(rank)
        torch.cuda.synchronize()
    dist.destroy_process_group()


def every_operation(rank):
    one, two = (torch.ones(size, device="cuda") for size in (COUNT, 2 * COUNT))
    dist.all_reduce(one)
    dist.all_gather_into_tensor(two, one)
    dist.reduce_scatter_tensor(one, two)
    dist.broadcast(one, 1)
    dist.all_to_all_single(two, two.clone())
    batch = [dist.P2POp(dist.isend, one, 1 - rank), dist.P2POp(dist.irecv, two[:COUNT], 1 - rank)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    dist.barrier()
    marey.step()


def assert_every_operation(found):
    for rank, collectives in enumerate(found):
        assert [(row["op"], row["bytes"] // 4 // COUNT, row["sequence"], row["peer"]) for row in collectives] == [
            ("all_reduce", 1, 0, None),
            ("all_gather", 1, 1, None),
            ("reduce_scatter", 2, 2, None),
            ("broadcast", 1, 3, 1),
            ("all_to_all", 2, 4, None),
            ("send", 1, 0, 1 - rank),
            ("recv", 1, 0, 1 - rank),
            ("barrier", 0, 5, None),
        ], collectives
        assert collectives[5]["correlation"] == collectives[6]["correlation"]


def nccl(out):
    found = on_two_ranks(every_operation, out)
    assert_every_operation(found)
    assert {row["source"] for row in found[0]} == {"nccl"}
    assert found[0][0]["algorithm"]
    assert not warnings_of(out / "trace")
    return {"all_reduce": f"{found[0][0]['algorithm']} {found[0][0]['protocol']}"}


def nccl_without_plugin(out):
    found = on_two_ranks(every_operation, out, joins_early=True)
    assert_every_operation(found)
    assert {row["source"] for row in found[0]} == {"torch"}
    [warning] = warnings_of(out / "trace")
    assert "plugin" in warning


def data_parallel(rank):
    Training(wrap=lambda model: DistributedDataParallel(model, bucket_cap_mb=1)).run(12)


def nccl_ddp_light(out):
    gradient_bytes = sum(parameter.nbytes for parameter in Training().model.parameters())
    for collectives in on_two_ranks(data_parallel, out, detail="light"):
        reduced = Counter()
        for row in collectives:
            reduced[row["step"]] += row["bytes"] * (row["op"] == "all_reduce")
        assert reduced == dict.fromkeys(range(12), gradient_bytes), reduced
    assert {row["device_detail"] for row in rows(out / "trace", "steps")} == {"events"}
    assert not warnings_of(out / "trace")


def replayed(rank):
    small, large = (torch.ones(size, device="cuda") for size in (COUNT, 4 * COUNT))
    dist.all_reduce(small)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        dist.all_reduce(small)
        large.neg_()
        dist.all_reduce(large)
    marey.step()
    for _ in range(3):
        graph.replay()
        marey.step()
    torch.cuda.synchronize()
    graph.reset()


def nccl_graph(out):
    found = on_two_ranks(replayed, out)
    for collectives in found:
        replays = [(step, 2 * step - 1 + index, size) for step in (1, 2, 3) for index, size in enumerate((1, 4))]
        assert [(row["step"], row["sequence"], row["bytes"] // 4 // COUNT) for row in collectives] == [
            (0, 0, 1),
            *replays,
        ]
    return {"sources": sorted({row["source"] for row in found[0]})}
