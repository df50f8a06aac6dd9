"""What the planners make of their tables and graphs: units, spellings, columns that are not used, and limits."""

import gzip
import itertools
import json

import generated
import pyarrow
import pytest
from commands import command
from test_place import chain

import marey

STEPS = "ranks,batch_size,step_s\n1,4,0.1\n1,12,0.2\n4,4,0.15\n4,12,0.25\n"
SPEEDS = [{"job": "bert", "partner": "resnet", "speed": 0.9}, {"job": "resnet", "partner": "bert", "speed": 0.9}]


@pytest.fixture
def write(tmp_path):
    numbers = itertools.count()

    def write(content):
        path = tmp_path / f"{next(numbers)}.{'csv' if isinstance(content, str) else 'json'}"
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    return write


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    generated.write_job(folder, 4, 6, slow=2, has_peak_memory=False)
    return folder


def plan_of(trace, schedule, **options):
    usual = {"global_batch": 220, "recorded_batch_size": 55, "steps_left": 10**6, "restart_cost": "1s"}
    return marey.elastic(trace, schedule=schedule, **{**usual, **options}).to_dict()


@pytest.mark.parametrize(
    ("heading", "cell", "limit"),
    [
        ("memory (MB)", 100, 100_000_000),
        ("memory.total [MiB]", "100 MiB", 100 << 20),
        ("GPU memory in GiB", 0.5, 1 << 29),
        ("VRAM", "2kB", 2000),
        ("memory_gb", 1, 10**9),
        ("memory_bytes", 30, 30),
    ],
)
def test_a_device_s_memory_is_read_in_any_unit(write, heading, cell, limit):
    rows = [{"name": "gpu", heading: cell}]
    for devices in write(f"name, {heading}\ngpu, {cell}\n"), rows, pyarrow.Table.from_pylist(rows):
        found = marey.place(write(chain([1, 1])), devices=devices)
        assert (found.to_dict()["devices"][0]["capacity_bytes"], found.warnings) == (limit, [])


def test_configurations_are_read_by_near_spellings(write, trace):
    headings = "# GPUs,Number of nodes,batch size per GPU,bandwidth [Gbit/s],Latency (µs),bucket size (MiB)"
    found = marey.predict(trace, configs=write(f"{headings}\n8,2,16,100,5,\n"), recorded_batch_size=8).to_dict()
    keys = "world_size", "nodes", "batch_size", "bandwidth_bytes_per_second", "latency_ns"
    assert [found[key] for key in keys] == [8, 2, 16, 12.5e9, 5000]


def test_step_times_are_the_same_in_any_unit(write):
    logged = "step,world size,per_device_train_batch_size,step time (ms)\n9,1,4,100\n9,1,12,200\n9,4,4,150\n9,4,12,250"
    plain, found = (marey.predict(write(text), world_size=2) for text in (STEPS, logged))
    assert found.to_dict()["predictions"] == plain.to_dict()["predictions"]
    assert 'the column "step" is not used' in found.warnings[0]


def test_a_gpu_s_ratings_are_read_in_any_unit(write, trace):
    headings = "GPU,Memory (MiB),Memory bandwidth (TB/s),FP32 (GFLOPS),TF32 TFLOP/s,BF16 PFLOPS"
    table = write(f"{headings}\nOwn,81920,3.35,66900,494.7,0.9894\n")
    built_in, own = marey.predict(trace, gpu="H100,Own", gpu_table=table, recorded_gpu="A100").to_dict()["predictions"]
    assert own["predicted_step_ns"] == pytest.approx(built_in["predicted_step_ns"], rel=1e-6)
    with pytest.raises(marey.Error, match="line 3: own is listed twice"):
        marey.predict(trace, gpu_table=write(table.read_text() + "own,100,1,100,1,1\n"))


def test_every_job_is_assigned_or_waits_within_its_memory(write):
    def assign(jobs):
        found = marey.colocate(SPEEDS, jobs=write(jobs), gpus_per_node=1, memory="8GB").to_dict()
        return len(found["assignment"]), len(found["waiting"])

    assert assign("job,gpus,memory\nbert,1,2GB\nresnet,,\n") == (2, 0)
    assert assign("Job name,Peak memory (MB)\nbert,5000\nresnet,5000\n") == (1, 1)
    with pytest.raises(marey.Error, match="line 3: nothing is known of the job resnett"):
        assign("job,gpus\nbert,1\nresnett\n")


def test_a_job_is_one_however_its_accents_are_stored():
    rows = [{"job": "r\u00e9snet", "partner": "re\u0301snet", "speed": 0.5}]
    assert [job["job"] for job in marey.colocate(rows).to_dict()["jobs"]] == ["r\u00e9snet"]


def test_a_rank_that_joins_keeps_to_its_own_limit(write, trace):
    period = plan_of(trace, write("time (min),event,rank,like,max batch size\n1,join,4,0,10\n"))["periods"][1]
    assert period["start_ns"] == 60e9
    assert 10 < period["batch_sizes"][4] <= 10 * period["accumulation"][4]


def test_keys_that_are_not_used_are_named(write):
    graph = chain([1, 1], author="me")
    graph["nodes"][1]["flops"] = 7
    warnings = marey.place(write(graph), devices=[{"device": "gpu", "rack": 3}]).warnings
    assert [warning.split(": ")[1].split(";")[0] for warning in warnings] == [
        'the column "rack" is not used',
        'the key "author" is not used',
        'the key "flops" is not used',
    ]


def test_a_graph_s_limits_hold_in_any_spelling(write):
    graph = chain([1, 1, 1], max_size_per_fpga_kb=0.015)
    del graph["maxSizePerFPGA"]
    with pytest.raises(marey.Error, match="over the 15 B"):
        marey.place(write(graph))
    graph = chain([1, 1], maxCPUs=1)
    graph["nodes"][0]["supported_on_fpga"] = "No"
    assert marey.place(write(graph)).to_dict()["placement"]["0"] == "cpu0"


def test_what_is_ambiguous_is_refused_with_its_cause(write, trace):
    graph = write(chain([1, 1]))
    for ask, message in [
        (lambda: marey.place(graph, devices=write("name,memory\ngpu,80\n")), 'line 2: memory is "80", which has no'),
        (lambda: marey.place(graph, devices=[{"name": "gpu", "free": "1GB"}]), '"free" may give memory'),
        (lambda: marey.place(graph, devices=write("name,memory\ngpu,1GB\n"), memory="2GB"), "and so does --memory"),
        (lambda: marey.place(write({"nodes": [], "edges": [], "gpuMemory": 1})), '"gpuMemory" may give maxSize'),
        (lambda: marey.place(write(chain([1], maxSizePerFPGA="n/a"))), 'maxSizePerFPGA is "n/a", which is no number'),
        (lambda: marey.predict(write(STEPS), configs=write("ranks,global batch\n4,8\n")), "may give batch_size"),
        (lambda: marey.predict(write(STEPS), configs=write("nodes,GPUs per node\n1,2\n")), "may give world_size"),
        (lambda: marey.predict(trace, configs=write("ranks,bandwidth (gb/s)\n4,8\n")), "may give bandwidth"),
        (lambda: plan_of(trace, write("time,event,rank\n5,join,4\n")), 'time_s is "5", which has no unit'),
        (lambda: plan_of(trace, write("time_s,event,rank,memory\n5,join,4,1GB\n")), "line 2: the trace has no memory"),
    ]:
        with pytest.raises(marey.Error, match=message):
            ask()


def test_what_is_past_a_limit_is_refused(write, trace):
    joining = [{"time_s": 1, "event": "join", "rank": rank} for rank in range(4, 1030)]
    for ask, message in [
        (lambda: marey.predict(write(STEPS), configs=itertools.repeat({"ranks": 2})), "limit of 100000 rows"),
        (lambda: marey.predict(write(STEPS), world_size=itertools.count(1)), "limit of 100,000 values"),
        (lambda: marey.predict(write(STEPS), batch_size=2**40), "over 100 years"),
        (lambda: marey.predict(trace, batch_size=2**40, recorded_batch_size=1), "over 100 years"),
        (lambda: marey.place(write(chain([1])), devices="1000000xgpu"), "give from 1 to 64"),
        (lambda: marey.place(write(chain([1], maxFPGAs=10**12))), "come to 1000000000000 devices"),
        (lambda: marey.place(write(chain([1e15]))), "over 100 years"),
        (lambda: marey.place(write({"nodes": [0] * 20_001})), "20001 nodes, which is over the limit"),
        (lambda: marey.colocate([{**SPEEDS[0], "job": "x" * 300}]), "limit of 256 characters"),
        (lambda: plan_of(trace, [{**joining[0], "rank": 10**6}]), "from 0 to 65535"),
        (lambda: plan_of(trace, joining), "may bring 1024 new ranks"),
        (lambda: plan_of(trace, None, steps_left=2**40), "the job would take over 100 years"),
    ]:
        with pytest.raises(marey.Error, match=message):
            ask()


def test_a_table_of_too_many_rows_is_refused_before_it_fills_the_memory(tmp_path):
    path = tmp_path / "steps.csv.gz"
    path.write_bytes(gzip.compress(b"ranks,batch_size,step_s\n" + b"1,4,1\n" * 10**7, 1))
    done = command("predict", path, before=["prlimit", "--data=1000000000", "--core=0"])
    assert (done.returncode, "over the limit of 100000 rows" in done.stderr) == (2, True), done.stderr
