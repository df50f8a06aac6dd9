"""Every rule has an entry, whose code runs, and which `marey explain` and docs/rules.md both show."""

import collections
import contextlib
import gc
import json
import os
import re
from concurrent import futures
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from clusters import Cluster
from commands import command
from forked import run

import marey
from marey._analysis.explain import entries

ROOT = Path(__file__).parent.parent
RULES = ROOT / "analyzers/diagnose/src/rules"
PAGE = ROOT / "docs/rules.md"
HEADINGS = {"bottleneck": "## Bottlenecks", "straggler": "## Causes of a straggler"}
# Where a rule's code gives its kind: in a `JobRule`, in a `LagRule`, or in a `Fault`.
KIND_IN_CODE = re.compile(r'(?:JobRule \{\s+kind: |const CAUSE: &\'static str = |fn cause\(&self\).*\{\s+)"(\w+)"')


@pytest.mark.parametrize(("folder", "topic"), [("job", "bottleneck"), ("rank", "straggler")])
def test_each_rule_has_an_entry_under_the_kind_that_it_reports(folder: str, topic: str) -> None:
    reported = [KIND_IN_CODE.search(file.read_text()) for file in RULES.glob(f"{folder}/*.rs") if file.stem != "mod"]
    explained = [entry for entry in entries() if entry.topic == topic]
    assert [entry.kind for entry in explained] == sorted(found[1] for found in reported)
    for entry in explained:
        assert all([entry.text, entry.details, entry.code("-"), entry.code("+")]), entry.kind
        assert entry.code("-") != entry.code("+")


def names_of_a_training_script(folder: Path) -> dict[str, object]:
    """What the entries' code takes for granted, on a CPU."""
    import torch
    import torch.distributed.checkpoint
    import torch.utils.checkpoint
    from torch import nn
    from torch.distributed import fsdp, pipelining

    def small_model() -> nn.Sequential:
        return nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)) for _ in range(2)))

    model, batch, heads = small_model(), torch.ones(4, 8), torch.ones(1, 2, 4, 8)
    modules = {"torch": torch, "nn": nn, "F": nn.functional, "dist": torch.distributed, "marey": marey, "os": os}
    modules |= {"dcp": torch.distributed.checkpoint, "gc": gc, "collections": collections, "contextlib": contextlib}
    imported = {"DataLoader": torch.utils.data.DataLoader, "checkpoint": torch.utils.checkpoint.checkpoint}
    imported |= {"fully_shard": fsdp.fully_shard, "pad_sequence": nn.utils.rnn.pad_sequence}
    imported |= {"Schedule1F1B": pipelining.Schedule1F1B, "SplitPoint": pipelining.SplitPoint}
    imported |= {"concurrent": SimpleNamespace(futures=futures)}
    numbers = {"step": 0, "rank": 0, "world_size": 1, "cores": 1, "ranks_on_this_host": 1, "is_last": False}
    numbers |= dict.fromkeys(["width", "vocabulary", "size", "rows", "length"], 2)
    numbers |= dict.fromkeys(["all_cores", "cores_of_this_rank"], os.sched_getaffinity(0))
    tensors = {"batch": batch, "x": batch, "q": heads, "k": heads, "v": heads, "images": heads, "values": [1.0]}
    tensors |= {"tensor": batch[0], "tensors": list(batch), "samples": list(batch), "dataset": batch[:2]}
    tensors |= {"loss": model(batch).sum(), "total": torch.zeros(()), "state": model.state_dict()}
    job = {"model": model, "blocks": list(model), "block": model[0], "linear_layers": [*model[0], *model[1]]}
    job |= {"ddp_model": nn.parallel.DistributedDataParallel(small_model()), "device": "cpu", "folder": folder}
    job |= {"optimizer": torch.optim.SGD(model.parameters()), "executor": futures.ThreadPoolExecutor(1)}
    job |= {"stage": pipelining.PipelineStage(model, 0, 1, torch.device("cpu")), "preprocess": torch.stack}
    job |= dict.fromkeys(["evaluate", "log_weights", "write_log", "train"], repr)
    return modules | imported | numbers | tensors | job


def run_both_sides_of_each_entry(folder: Path) -> list[str]:
    os.chdir(folder)
    failures = []
    for entry in entries():
        for sign in "-+":
            names = names_of_a_training_script(folder / f"checkpoint{sign}")
            try:
                with mock.patch.dict(os.environ):
                    exec(entry.code(sign), names)
                if "saving" in names:
                    names["saving"].result()
            except Exception as error:
                failures.append(f"{entry.kind} {sign}: {error!r}")
    return failures


def test_the_code_before_and_after_each_fix_runs(tmp_path: Path) -> None:
    [outcome] = run(run_both_sides_of_each_entry, tmp_path, ranks=1, env={"CUDA_VISIBLE_DEVICES": ""})
    assert outcome.value == []


def page_of_entries() -> str:
    blocks = []
    for topic, heading in HEADINGS.items():
        blocks.append(heading)
        kind = None
        for entry in (entry for entry in entries() if entry.topic == topic):
            if entry.kind != kind:
                kind = entry.kind
                blocks.append(f"### {kind}")
            blocks += [entry.text, "\n".join(["```diff", *entry.diff, "```"])]
    return "\n\n".join(blocks) + "\n"


def test_the_manual_has_the_entries() -> None:
    opening = PAGE.read_text().partition(HEADINGS["bottleneck"])[0]
    if os.environ.get("UPDATE_EXPECT"):
        PAGE.write_text(opening + page_of_entries())
    assert PAGE.read_text() == opening + page_of_entries(), "run this test with UPDATE_EXPECT=1"


def test_a_kind_that_several_rules_report_has_all_their_entries() -> None:
    explained = marey.explain("gc", "host_stall", "gc")
    found = [(entry["kind"], entry["topic"]) for entry in explained.to_dict()["entries"]]
    assert found == [("gc", "bottleneck"), ("gc", "straggler"), *[("host_stall", "straggler")] * 2]
    assert explained.to_dict()["entries"][2]["after"] == "if rank == 0 and step % 100 == 0:\n    log_weights(model)"
    assert json.loads(command("explain", "gc", "host_stall", "--json").stdout) == explained.to_dict()


def test_without_a_kind_all_are_listed() -> None:
    printed = command("explain").stdout
    assert printed == f"{marey.explain()}\n"
    assert re.findall(r"^  (\w+)", printed, re.M) == [entry.kind for entry in entries()]
    assert max(map(len, printed.splitlines())) <= 80


def test_an_unknown_kind_is_refused_with_the_nearest_one() -> None:
    done = command("explain", "Synchronization")
    assert (done.returncode, done.stdout) == (2, "")
    assert "'Synchronization'; did you mean synchronisation? `marey explain` lists them all" in done.stderr
    for kind in "", "xyzzy", None, ["gc", "drift"]:
        with pytest.raises(marey.Error, match="there is no bottleneck or cause of the kind"):
            marey.explain(kind)


def test_analyze_ends_with_the_command_that_explains_what_it_found(tmp_path: Path) -> None:
    Cluster(4, 12, slow=1).write(tmp_path / "run")
    last_line = str(marey.open(tmp_path / "run").analyze()).splitlines()[-1]
    assert last_line.startswith("More: marey explain slow_device")
    assert str(marey.explain(*last_line.split()[3:])).startswith("slow_device, a cause of a straggler\n")
