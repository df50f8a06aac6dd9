"""The summary's tables, on real profiles and a real recording."""

import json
import subprocess
import sys
from pathlib import Path

import pyarrow
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import marey
from marey._native import TABLES

KINETO = Path(__file__).resolve().parents[2] / "shared/data/kineto"
needs_data = pytest.mark.skipif(not KINETO.exists(), reason="the public traces are not beside this checkout")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def command(*words):
    return subprocess.run([sys.executable, "-m", "marey", *map(str, words)], capture_output=True, text=True)


def total(trace, table, column, **options):
    return sum(value or 0 for value in trace.summary_table(table, **options)[column].to_pylist())


def profiled(path, work):
    with torch.profiler.profile(record_shapes=True) as profile:
        work()
    profile.export_chrome_trace(str(path))
    return marey.open(path)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder, layer = tmp_path_factory.mktemp("tables") / "trace", nn.Linear(16, 32)
    with marey.record(folder):
        for _ in range(3):
            with marey.span("forward"):
                layer(torch.ones(8, 16))
            marey.step()
    return folder


def test_a_recordings_products_have_flops_and_annotations(recorded):
    rows = marey.open(recorded).summary_table("flops", by=["step", "name", "annotation"]).to_pylist()
    expected = [(step, "aten::addmm", "forward", 2 * 8 * 16 * 32) for step in range(3)]
    assert [(row["step"], row["name"], row["annotation"], row["flops"]) for row in rows] == expected


def test_python_and_the_command_line_give_the_same_rows(recorded):
    table = marey.open(recorded).summary_table("operators", by="step,name", sort="host_ns", top=2, steps="1:")
    options = "--table", "operators", "--by", "step,name", "--sort", "host_ns", "--top", 2, "--steps", "1:"
    assert json.loads(command("summary", recorded, *options, "--json").stdout)["rows"] == table.to_pylist()
    assert table["step"].to_pylist() == [1, 1, 2, 2]
    assert "aten::linear" in command("summary", recorded, *options).stdout


def test_an_empty_table_keeps_its_types_and_says_what_it_needs(recorded):
    with pytest.warns(UserWarning, match="needs operators that launch"):
        table = marey.open(recorded).summary_table("sequences")
    assert (table.num_rows, table.schema.field("kernels").type) == (0, pyarrow.list_(pyarrow.string()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--table", "kernel"], "the tables are time, idle"),
        (["--table", "time", "--by", "name"], "its keys are rank, step, device"),
        (["--table", "time", "--sort", "rank"], "its figures are total_ns"),
        (["--table", "time", "--top", "0"], "at least 1"),
        (["--by", "rank"], "need --table"),
    ],
)
def test_a_mistake_is_answered_with_the_choices(recorded, options, message):
    done = command("summary", recorded, *options)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


def test_flops_of_convolutions_and_products_are_pytorchs_own(tmp_path):
    layers = (
        nn.Conv2d(3, 8, 3, stride=2, padding=1),
        nn.Conv2d(8, 4, (3, 1), dilation=2),
        nn.ConvTranspose2d(4, 6, 2, 2),
    )
    model = nn.Sequential(*layers, nn.Flatten(2), nn.LazyLinear(5))

    def work():
        output = model(torch.ones(2, 3, 17, 13))
        (output @ output.mT).sum().backward()

    work()
    with FlopCounterMode(display=False) as counter:
        work()
    assert total(profiled(tmp_path / "profile.json", work), "flops", "flops") == counter.get_total_flops() > 0


@pytest.mark.parametrize(("is_causal", "pairs"), [(False, 16 * 16), (True, 16 * 17 // 2)])
def test_attention_counts_only_the_pairs_that_attend(tmp_path, is_causal, pairs):
    x = torch.ones(2, 3, 16, 8, requires_grad=True)

    def work():
        nn.functional.scaled_dot_product_attention(x, x, x, is_causal=is_causal).sum().backward()

    flops = profiled(tmp_path / "profile.json", work).summary_table("flops", by="start")["flops"]
    assert flops.to_pylist() == [products * 2 * (2 * 3) * pairs * 8 for products in (2, 5)]


@needs_data
@pytest.mark.parametrize(
    "name", ["jobs/resnet50-workers-4", "single/a100-ddp-groups.json.gz", "single/mi300-bert.json.gz"]
)
def test_the_tables_of_a_real_profile_agree_with_each_other(name):
    trace = marey.open(KINETO / name)
    [rank] = trace.summary().to_dict()["ranks"]
    split = rank["time_split"]
    assert (split["compute_ns"], split["overlap_ns"]) == (rank["compute_ns"], rank["overlap_ns"])
    assert split["total_ns"] - split["idle_ns"] == rank["gpu_busy_ns"]
    assert total(trace, "idle", "idle_ns") == total(trace, "time", "idle_ns") == split["idle_ns"]
    assert total(trace, "kernels", "total_ns") == rank["kernel_ns"] + total(trace, "copies", "total_ns")
    for table in TABLES:
        assert max(map(len, trace._summary_table(table, None, None, None, None, None).text().splitlines())) <= 80


@needs_data
def test_large_products_are_near_the_roof_of_an_h100():
    trace = marey.open(KINETO / "single/h100-qwen.json.gz")
    largest = trace.summary_table("flops").to_pylist()[0]
    rows, inner, columns = 8944, 1024, 2816
    assert (largest["shapes"], largest["bound"]) == (f"[[{rows},{inner}],[{inner},{columns}]]", "compute")
    moved = 2 * (rows * inner + inner * columns + rows * columns)
    assert largest["flops_per_byte"] == pytest.approx(2 * rows * inner * columns / moved)
    assert largest["roof_share"] == pytest.approx(largest["flops_per_second"] / 989e12, rel=0.01)
    assert largest["flops_per_byte"] in trace.summary_plot("flops").data[-1].x
