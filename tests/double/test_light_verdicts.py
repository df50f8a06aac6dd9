"""What the analysis makes of simulated jobs whose GPUs were timed by events alone."""

import time

import pytest
import rig
from simulated import play_script, simulate

import marey


@pytest.fixture(scope="module")
def clock(tmp_path_factory):
    return rig.build_clock(tmp_path_factory.mktemp("clock"))


@pytest.fixture
def analyzed(play, clock, tmp_path, monkeypatch):
    def analyzed(*job, **faults):
        scripts, step_ns = simulate(*job, **faults)
        origin = time.time_ns() - 20 * 10**9
        monkeypatch.setenv("LD_PRELOAD", str(clock))
        for number in range(len(scripts)):
            play(play_script, number, scripts, origin)
        analysis = marey.open(tmp_path).analyze().to_dict()
        assert analysis["measured_step_ns"] == pytest.approx(step_ns, rel=0.02)
        return analysis, step_ns - simulate(*job, kernels=faults.get("kernels", 50))[1]

    return analyzed


@pytest.mark.parametrize(
    ("style", "synchronizes", "kernels"),
    [("data", True, 50), ("data", False, 50), ("data", False, 600), ("tensor", True, 600), ("graphs", True, 50)],
)
def test_a_slow_gpu_is_named_and_priced(analyzed, style, synchronizes, kernels):
    analysis, true_gain_ns = analyzed(style, synchronizes, slow_gpu=1.3, kernels=kernels)
    [finding] = analysis["findings"]
    assert (analysis["verdict"], finding["ranks"], finding["cause"]) == ("stragglers", [2], "slow_device")
    assert finding["gain_ns"] == pytest.approx(true_gain_ns, rel=0.15)


@pytest.mark.parametrize("style", ["data", "tensor"])
@pytest.mark.parametrize(("fault", "cause"), [("stall_ms", "host_stall"), ("loading_ms", "data_loading")])
def test_a_late_host_is_not_taken_for_a_slow_gpu_nor_are_its_victims(analyzed, style, fault, cause):
    analysis, true_gain_ns = analyzed(style, True, **{fault: 40})
    [finding] = analysis["findings"]
    assert (analysis["verdict"], finding["ranks"], finding["cause"]) == ("stragglers", [2], cause)
    assert finding["gain_ns"] == pytest.approx(true_gain_ns, rel=0.15)


@pytest.mark.parametrize(
    ("synchronizes", "faults"), [(True, {"kernels": 1500}), (False, {"kernels": 1500}), (False, {"stall_ms": 40})]
)
def test_a_gpu_that_never_runs_dry_gets_no_blame_and_no_advice(analyzed, synchronizes, faults):
    analysis, _ = analyzed("data", synchronizes, **faults)
    assert (analysis["verdict"], analysis["bottlenecks"]) == ("healthy", [])
