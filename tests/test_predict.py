import json
from pathlib import Path

import forked
import generated
import pyarrow
import pytest
from commands import command

import marey

DATA = Path(__file__).parents[2] / "shared/data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="the public measurements are not beside this checkout")


@pytest.fixture(scope="module")
def two_nodes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    generated.write_job(folder, 16, 6)
    return folder


def test_two_gpus_speak_for_eight_only_with_a_wide_interval(tmp_path):
    results = {}
    for ranks in 2, 4:
        generated.write_job(tmp_path / str(ranks), ranks, 6)
        results[ranks] = marey.predict(tmp_path / str(ranks), world_size=8).to_dict()
    widths = {ranks: result["high_step_ns"] / result["predicted_step_ns"] for ranks, result in results.items()}
    assert widths[2] > 1.5 > widths[4]
    assert [any("two GPUs" in warning for warning in result["warnings"]) for result in results.values()] == [
        True,
        False,
    ]


def step_of(nodes, ranks, batch_size):
    network = (0.02 if nodes == 1 else 0.2 * ranks**0.15) * (ranks - 1) / ranks
    return ((0.01 + 0.004 * batch_size) ** 2 + network**2) ** 0.5


MEASURED = [
    {"nodes": nodes, "ranks": ranks, "batch_size": size, "step_s": round(step_of(nodes, ranks, size), 4)}
    for nodes, ranks in [(1, 1), (1, 4), (3, 12), (4, 16)]
    for size in (16, 64)
]


def test_a_sweep_is_a_table_a_plot_and_json(two_nodes, tmp_path):
    words = "predict", two_nodes, "--world-size", "16,64,256", "--bandwidth", "400Gbit"
    done = command(*words, "--json", "--plot", tmp_path / "curve.html")
    rows = json.loads(done.stdout)["predictions"]
    assert [(row["world_size"], row["nodes"]) for row in rows] == [(16, 2), (64, 8), (256, 32)]
    assert [row["predicted_step_ns"] for row in rows] == sorted({row["predicted_step_ns"] for row in rows})
    for row in rows:
        assert row["low_step_ns"] < row["predicted_step_ns"] < row["high_step_ns"]
        assert row["compute_ns"] + row["exposed_communication_ns"] + row["idle_ns"] == row["predicted_step_ns"]
    assert "exposed communication" in (tmp_path / "curve.html").read_text()
    text = command(*words).stdout
    assert text.split()[:3] == ["ranks", "nodes", "step"]
    assert max(map(len, text.splitlines())) <= 80


def test_a_gpu_of_one_s_own_comes_from_a_file(two_nodes, tmp_path):
    table = tmp_path / "gpus.csv"
    table.write_text(command("predict", "--list-gpus").stdout + "Twice,80,6700,133.8,989.4,1978.8,\n")
    found = marey.predict(two_nodes, gpu=["H100", "twice"], gpu_table=table, recorded_gpu="H100").to_dict()[
        "predictions"
    ]
    assert [row["gpu"] for row in found] == ["H100 SXM", "Twice"]
    assert found[1]["compute_ns"] == pytest.approx(found[0]["compute_ns"] / 2, rel=0.01)


@pytest.mark.parametrize("rate", ["1Gbit", "1 Gbps", "1000Mb/s", "125MB/s", "1gbit/s", 125e6])
def test_a_rate_may_be_written_in_bits_or_bytes(two_nodes, rate):
    assert marey.predict(two_nodes, bandwidth=rate).to_dict()["bandwidth_bytes_per_second"] == 125e6


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--bandwidth", "100"], "give a number with a unit"),
        (["--bandwidth", "10gb/s"], "give a number with a unit"),
        (["--world-size", "0"], "at least 1"),
        (["--world-size", "4", "--nodes", "8"], "cannot fill"),
        (["--batch-size", "64"], "--recorded-batch-size"),
        (["--gpu", "H100"], "--recorded-gpu"),
        (["--bucket-size", "1MiB"], "does not show each gradient"),
        (["--strategy", "star"], "choose from ring"),
        (["--plot", "curve.png"], "ends in .html"),
    ],
)
def test_what_the_trace_cannot_answer_is_refused_with_the_remedy(two_nodes, words, message):
    done = command("predict", two_nodes, *words)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


def train_ddp(folder, bucket_mib):
    import torch

    layers = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(6)))
    is_alone = not torch.distributed.is_initialized()
    model = layers if is_alone else torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=bucket_mib)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with marey.record(folder, steps="3:9", batch_size=32):
        for _ in range(9):
            model(torch.ones(32, 512)).sum().backward()
            optimizer.step()


def test_buckets_carry_every_gradient_and_small_ones_start_sooner(tmp_path):
    """On so slow a link, a step is all the gradients' bytes and the two hops of one bucket."""
    forked.run(train_ddp, tmp_path / "one", 25)
    forked.run(train_ddp, tmp_path / "two", 1, ranks=2)
    gradient_bytes = 6 * 513 * 512 * 4
    for trace in "one", "two":
        asked = {"world_size": 2, "bandwidth": 1e3 / 0.94, "latency": "1h", "bucket_size": ["1MiB", "3MiB", "1GiB"]}
        for row in marey.predict(tmp_path / trace, **asked).to_dict()["predictions"]:
            assert row["predicted_step_ns"] / 1e9 == pytest.approx(gradient_bytes / 1e3 + 7200, abs=2)
    small, large = marey.predict(tmp_path / "two", bandwidth="1Mbit", bucket_size="1MiB,1GiB").to_dict()["predictions"]
    assert small["predicted_step_ns"] < large["predicted_step_ns"]


def test_a_table_predicts_beyond_itself_in_the_order_asked(tmp_path):
    saved = tmp_path / "Runs.CSV"
    lines = [f"{row['nodes']};{row['ranks']};{row['batch_size']};{row['step_s'] * 1000:.1f}" for row in MEASURED]
    saved.write_text(
        "Mesures d'été\n\nNodes;GPUs;Batch size;Step (ms)\n" + "\n".join(lines).replace(".", ","), "cp1252"
    )
    asked = [{"nodes": 16, "ranks": 64, "batch_size": 32}, {"nodes": 1, "ranks": 2, "batch_size": 128}]
    for source in saved, MEASURED, pyarrow.Table.from_pylist(MEASURED):
        found = [
            row["predicted_step_ns"] / 1e9 for row in marey.predict(source, configs=asked).to_dict()["predictions"]
        ]
        assert found == pytest.approx([step_of(**config) for config in asked], rel=0.02)


@pytest.mark.parametrize(
    ("rows", "asked", "message"),
    [
        (MEASURED[:4], {"world_size": 16}, "no row has several nodes"),
        (MEASURED, {"gpu": "H100"}, "the rest needs a trace"),
        ([*MEASURED, {**MEASURED[0], "step_s": -1}], {}, r"measured\[8\]: the step takes -1"),
        ([{**MEASURED[0], "sync_s": 9}], {}, "a part of the step"),
    ],
)
def test_what_a_table_cannot_answer_is_refused(rows, asked, message):
    with pytest.raises(marey.Error, match=message):
        marey.predict(rows, **asked)


@needs_data
def test_a_real_trace_with_nothing_changed_is_predicted_as_measured():
    found = marey.predict(DATA / "kineto/jobs/ddp-resnet-4rank-rocm").to_dict()
    assert found["predicted_step_ns"] == found["measured_step_ns"]
    assert [link["reach"] for link in found["links"]] == ["within_node"]
