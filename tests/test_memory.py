"""The memory of real jobs on CPUs, against PyTorch's own accounting and against reruns."""

import collections
import json
import os
import signal
import time

import forked
import pytest

import marey

MB = 10**6


class Job:
    def __init__(self, batch=16, checkpoints=False, wrap=lambda model: model, fused=True):
        import torch
        from torch import nn
        from torch.utils.checkpoint import checkpoint

        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(64, 4, 256, dropout=0) for _ in range(4))

            def forward(self, x):
                for block in self.blocks:
                    x = checkpoint(block, x, use_reentrant=False) if checkpoints else block(x)
                return x

        self.model = wrap(Model())
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=fused)
        self.draw = lambda: torch.randn(48, batch, 64)
        self.parameter_bytes = sum(parameter.nbytes for parameter in self.model.parameters())

    def step(self):
        outputs = self.model(self.draw())
        outputs.square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return outputs.detach()


def only_rank(folder, **selection):
    [rank] = marey.open(folder).memory(**selection).to_dict()["ranks"]
    return rank


def held(rank):
    return {part["category"]: part["bytes"] for part in rank["at_peak"]}


def record_and_profile(folder):
    import torch

    for name, options in {"plain": {}, "checkpointed": {"checkpoints": True}, "halved": {"batch": 8}}.items():
        # The model is older than its recording, as it is under `with marey.record`.
        job = Job(**options)
        with marey.record(folder / name):
            for _ in range(4):
                job.step()
    with torch.profiler.profile(profile_memory=True) as profiler:
        job = Job()
        for _ in range(3):
            job.step()
    profiler.export_chrome_trace(str(folder / "profile.json"))
    return job.parameter_bytes


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("memory")
    return folder, forked.run(record_and_profile, folder).value


def test_the_peak_is_pytorchs_and_its_parts_are_the_models(runs):
    folder, parameter_bytes = runs
    events = json.loads((folder / "profile.json").read_text())["traceEvents"]
    counted = max(event["args"]["Total Allocated"] for event in events if event["name"] == "[memory]")
    recorded, imported = only_rank(folder / "plain"), only_rank(folder / "profile.json")
    assert recorded["peak_bytes"] == pytest.approx(counted, rel=0.05)
    assert imported["peak_bytes"] == pytest.approx(counted, rel=0.001)
    assert held(recorded)["parameters"] == parameter_bytes
    for rank in recorded, imported:
        assert sum(held(rank).values()) == rank["peak_bytes"]
        assert held(rank)["optimizer_state"] == pytest.approx(2 * parameter_bytes, rel=0.01)
        assert rank["peak_at"]["phase"] == "backward"
    assert held(imported)["activations"] == pytest.approx(held(recorded)["activations"], rel=0.02)
    assert recorded["by_module"][0]["name"].startswith("Model.blocks.*")
    assert (recorded["by_line"][0]["file"], recorded["by_line"][0]["category"]) == ("test_memory.py", "activations")
    assert (recorded["growth"], recorded["out_of_memory"]) == ([], None)


@pytest.mark.parametrize(("kind", "rerun"), [("checkpoint", "checkpointed"), ("halve_batch", "halved")])
def test_a_saving_is_what_a_rerun_saves(runs, kind, rerun):
    before, after = only_rank(runs[0] / "plain"), only_rank(runs[0] / rerun)
    [saving] = [saving for saving in before["savings"] if saving["kind"] == kind]
    assert saving["saved_bytes"] == pytest.approx(before["peak_bytes"] - after["peak_bytes"], rel=0.1)


def test_a_checkpointed_model_is_not_told_to_checkpoint(runs):
    rank = only_rank(runs[0] / "checkpointed")
    assert "checkpoint" not in [saving["kind"] for saving in rank["savings"]]
    assert rank["at_peak"][0]["category"] == "activations"


def test_the_plot_reaches_the_peak(runs):
    result = marey.open(runs[0] / "plain").memory()
    stacked = [curve.y for curve in result.plot().data if curve.stackgroup]
    assert max(map(sum, zip(*stacked, strict=True))) == result.to_dict()["ranks"][0]["peak_bytes"]


def distributed(folder):
    import torch
    from torch.distributed.fsdp import fully_shard

    def shard(model):
        for unit in [*model.blocks, model]:
            fully_shard(unit)
        return model

    batch = 4 if torch.distributed.get_rank() == 1 else 1
    for name, wrap in {"ddp": torch.nn.parallel.DistributedDataParallel, "fsdp": shard}.items():
        with marey.record(folder / name):
            job = Job(batch, wrap=wrap)
            for _ in range(5):
                job.step()
    return job.parameter_bytes


def test_buckets_and_shards_are_sized_and_the_fullest_rank_is_explained(tmp_path):
    whole = forked.run(distributed, tmp_path, ranks=2)[0].value
    ddp, fsdp = (marey.open(tmp_path / name).memory(steps="2:5").to_dict() for name in ("ddp", "fsdp"))
    assert held(ddp["ranks"][1])["communication_buffers"] == pytest.approx(whole, rel=0.02)
    [sharding] = [saving for saving in ddp["ranks"][0]["savings"] if saving["kind"] == "shard_optimizer"]
    assert sharding["saved_bytes"] == pytest.approx(whole, rel=0.02)
    sharded = held(fsdp["ranks"][1])
    assert (sharded["parameters"], sharded["optimizer_state"]) == pytest.approx((whole / 2, whole), rel=0.02)
    assert sharded["gathered_parameters"] >= whole / 5
    assert "shard_optimizer" not in [saving["kind"] for saving in fsdp["ranks"][0]["savings"]]
    for result in ddp, fsdp:
        assert result["fullest_rank"] == 1
        assert result["why_fullest"].endswith("more of activations")


def keep_outputs(history, outputs):
    history.append(outputs.repeat(20, 1, 1))


def keeping(folder, most, detail):
    job, history = Job(batch=1), collections.deque(maxlen=most)
    with marey.record(folder, detail=detail):
        for _ in range(40):
            keep_outputs(history, job.step())
    return history[0].nbytes


@pytest.mark.parametrize("detail", ["auto", "light"])
def test_a_leak_is_measured_and_placed_and_leads_the_analysis(tmp_path, detail):
    each = forked.run(keeping, tmp_path, None, detail).value
    rank = only_rank(tmp_path)
    assert rank["growth_bytes_per_step"] == pytest.approx(each, rel=0.03)
    [place] = rank["growing"]
    assert (place["name"], place["line"]) == ("keep_outputs", keep_outputs.__code__.co_firstlineno + 1)
    assert place["bytes_per_step"] == each
    assert rank["growth"][0]["runs_out_at_step"] > 40
    text = str(marey.open(tmp_path).analyze())
    assert text.startswith("Memory grows: on rank 0, the tensors on the host grow by 24")
    assert "keep_outputs" in text
    assert "Nothing to change" not in text
    assert "leak" in [event["kind"] for event in marey.watch(tmp_path, wait=0)]


def test_a_history_that_is_bounded_is_no_leak(tmp_path):
    forked.run(keeping, tmp_path, 20, "auto")
    assert (only_rank(tmp_path)["growing"], only_rank(tmp_path)["growth_bytes_per_step"]) == ([], 0)
    assert marey.open(tmp_path).analyze().to_dict()["memory"] == {"leak": None, "out_of_memory": None}


def ask_for_too_much():
    import torch

    return torch.empty(2**50, dtype=torch.uint8)


def running_out(folder, detail, goes_on):
    def fail():
        try:
            ask_for_too_much()
        except RuntimeError as error:
            return type(error), str(error).splitlines()[0]

    job, unrecorded = Job(batch=2), fail()
    with marey.record(folder, detail=detail, full_every=2):
        for _ in range(5):
            job.step()
        job.model.blocks[2].register_forward_hook(lambda *_: None if goes_on else ask_for_too_much())
        recorded = fail()
        try:
            job.step()
        except RuntimeError:
            return recorded == unrecorded


@pytest.mark.parametrize("detail", ["auto", "light"])
def test_a_failed_allocation_passes_on_unchanged_and_leads_the_analysis(tmp_path, detail):
    assert forked.run(running_out, tmp_path, detail, False).value
    analysis = marey.open(tmp_path).analyze()
    assert str(analysis).startswith("Out of memory: rank 0 asked in step 5 for")
    failure = analysis.to_dict()["memory"]["out_of_memory"]
    assert (failure["cause"], failure["requested_bytes"]) == ("too_large", 2**50)
    assert failure["where"][0]["name"] == "ask_for_too_much"
    categories = {part["category"] for part in failure["held"]}
    assert categories >= {"parameters", "optimizer_state", *(["activations"] if detail == "auto" else [])}


def test_a_failure_that_the_job_gets_over_is_only_counted(tmp_path):
    forked.run(running_out, tmp_path, "auto", True)
    assert (only_rank(tmp_path)["out_of_memory"], only_rank(tmp_path)["survived_failures"]) == (None, 1)


class Ballast:
    """A dataset whose worker comes to hold 60 MB of its own."""

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        self.held = getattr(self, "held", None) or b"x" * 60 * MB
        return index


def killed_beside_a_worker(folder):
    import torch

    with marey.record(folder, detail="light"):
        batches = iter(torch.utils.data.DataLoader(Ballast(), num_workers=1, multiprocessing_context="fork"))
        for _ in batches:
            time.sleep(0.05)
            marey.step()
            if any((row["worker_bytes"] or 0) >= 60 * MB for row in forked.rows(folder, "steps")):
                os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_job_is_said_to_have_run_out_only_if_its_last_readings_show_that(tmp_path):
    forked.run(killed_beside_a_worker, tmp_path, code=-signal.SIGKILL)
    last = forked.rows(tmp_path, "steps")[-1]
    assert 60 * MB <= last["worker_bytes"] < last["host_used_bytes"] > last["resident_bytes"] > 10 * MB
    [file] = tmp_path.glob("processes/*.json")
    process = json.loads(file.read_text())

    def said_with(**reading):
        file.write_text(json.dumps(process | {"host_memory": {"limit_bytes": 1000 * MB, "is_cgroup": True, **reading}}))
        return " ".join(str(marey.open(tmp_path).analyze()).split()), str(marey.open(tmp_path).memory())

    analysis, memory = said_with(used_bytes=300 * MB)
    assert "Out of memory" not in analysis
    assert "Rank 0 was killed: at the last reading" in memory
    assert "probably by the kernel's OOM killer" in said_with(used_bytes=970 * MB)[0]
    assert "the kernel has killed for lack of host memory" in said_with(used_bytes=300 * MB, oom_kills=1)[0]
