"""From a real job to advice: samples of stacks, the arguments of operators, and what is made of them."""

import json
import threading
import time

import pytest
import torch
from commands import command
from forked import run
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import marey

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def spin(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


def summarise():
    spin(0.04)


def training(model=None):
    model = model or nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(inputs):
        model(inputs).sum().backward()
        optimizer.step()

    return step


def job_with_a_helper(folder, calls_it):
    step = training()
    with marey.record(folder, batch_size=512):
        for _ in range(25):
            step(torch.ones(512, 256))
            if calls_it:
                summarise()


@pytest.fixture(scope="module")
def slow(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slow")
    run(job_with_a_helper, folder, True)
    return folder


def bottleneck(folder, kind):
    found = {it["kind"]: it for it in marey.open(folder).analyze().to_dict()["bottlenecks"]}
    assert kind in found, list(found)
    return found[kind]


def test_a_slow_helper_is_named_with_its_file_and_line(slow):
    place = bottleneck(slow, "host_code")["where"][0]
    assert (place["name"], place["file"]) == ("spin", "test_advice.py")
    assert place["line"] - spin.__code__.co_firstlineno in (1, 2, 3)
    assert "At: spin (test_advice.py:" in command("analyze", slow).stdout


@pytest.mark.alone
def test_what_if_prices_the_same_fix(slow):
    priced = json.loads(command("what-if", slow, "--fix", "host-code", "--json").stdout)
    assert priced["gain_ns"] == pytest.approx(bottleneck(slow, "host_code")["gain_ns"], rel=0.1)
    refusal = command("what-if", slow, "--fix", "slowness")
    assert refusal.returncode == 2
    assert "host_code" in refusal.stderr


def test_rates_are_given_in_samples_and_tokens(slow):
    result = marey.open(slow).analyze(tokens=1024).to_dict()
    assert result["efficiency"]["samples_per_second"] == pytest.approx(512e9 / result["measured_step_ns"])
    assert result["efficiency"]["tokens_per_second"] == pytest.approx(1024e9 / result["measured_step_ns"])


def test_diff_names_the_cause_that_went(slow, tmp_path):
    run(job_with_a_helper, tmp_path, False)
    causes = marey.diff(slow, tmp_path).to_dict()["causes"]
    assert ("host_code", "gone") in [(cause["kind"], cause["turn"]) for cause in causes]


def test_functions_and_modules_have_tables_and_stacks_a_flame_graph(slow, tmp_path):
    trace = marey.open(slow)
    functions = {row["name"]: row for row in trace.summary_table("functions").to_pylist()}
    assert functions["job_with_a_helper"]["total_ns"] > functions["summarise"]["total_ns"] > 0
    assert functions["summarise"]["total_ns"] >= functions["spin"]["self_ns"]
    whole, *parts = trace.summary_table("modules").to_pylist()
    assert whole["host_ns"] == whole["self_host_ns"] + sum(part["host_ns"] for part in parts)
    assert len(parts) == 3
    assert "summarise" in trace.summary_plot("functions").data[0].labels
    assert command("summary", slow, "--table", "functions", "--plot", tmp_path / "flames.html").returncode == 0
    assert '"showSendToCloud": false' in (tmp_path / "flames.html").read_text()
    assert "summarise" in (tmp_path / "flames.html").read_text()
    with pytest.raises(marey.Error, match="on a GPU"):
        trace.summary_plot("flops")
    with pytest.raises(marey.Error, match="flops and functions"):
        trace.summary_plot("idle")


class SlowSamples(torch.utils.data.Dataset):
    def __len__(self):
        return 25

    def __getitem__(self, _):
        spin(0.04)
        return torch.ones(256)


def job_with_a_slow_worker(folder):
    step = training()
    with marey.record(folder):
        for batch in torch.utils.data.DataLoader(SlowSamples(), num_workers=1, multiprocessing_context="fork"):
            step(batch)


def test_a_wait_for_a_worker_is_placed_in_the_workers_code(tmp_path):
    run(job_with_a_slow_worker, tmp_path)
    assert bottleneck(tmp_path, "input_pipeline")["where"][0]["name"] == "spin"


def job_beside_a_thread(folder, work):
    step, stop = training(nn.Sequential(*(nn.Linear(256, 256) for _ in range(8)))), threading.Event()

    def repeat():
        while not stop.is_set():
            work(0.02)

    threading.Thread(target=repeat).start()
    with marey.record(folder):
        for _ in range(30):
            step(torch.ones(256, 256))
    stop.set()


@pytest.mark.alone
def test_a_thread_that_holds_the_gil_is_named_and_one_that_sleeps_is_not(tmp_path):
    run(job_beside_a_thread, tmp_path / "busy", spin)
    assert bottleneck(tmp_path / "busy", "gil_contention")["where"][0]["name"] == "spin"
    run(job_beside_a_thread, tmp_path / "idle", time.sleep)
    assert "GIL" not in str(marey.open(tmp_path / "idle").analyze(all=True))


def job_with_strides(folder):
    model = nn.Sequential(nn.Conv2d(3, 8, 3, stride=2, padding=1), nn.Conv2d(8, 8, 3, dilation=2), nn.Linear(12, 4))
    step, images = training(model), torch.ones(2, 3, 32, 32)
    with FlopCounterMode(display=False) as counter:
        step(images)
    with marey.record(folder):
        for _ in range(6):
            step(images)
    return counter.get_total_flops()


def test_a_recordings_flops_are_pytorchs_own(tmp_path):
    counted = run(job_with_strides, tmp_path).value
    assert marey.open(tmp_path).analyze().to_dict()["efficiency"]["flops_per_step"] == counted


def profile_with_no_marks(file, iterations):
    step = training()
    with torch.profiler.profile() as profiler:
        for _ in range(iterations):
            step(torch.ones(64, 256))
            time.sleep(0.05)
    profiler.export_chrome_trace(str(file))


@pytest.mark.parametrize(("iterations", "steps"), [(2, []), (3, [0, 1, 2])])
def test_a_profile_with_no_marks_gets_its_steps_from_three_updates_or_more(tmp_path, iterations, steps):
    run(profile_with_no_marks, tmp_path / "profile.json", iterations)
    trace = marey.open(tmp_path / "profile.json")
    assert trace.steps["step"].to_pylist() == steps
    assert any("optimizer's updates" in warning for warning in trace.warnings) == bool(steps)
