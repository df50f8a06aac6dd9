"""PyTorch's memory snapshots, and the memory events of its profiler."""

import gzip
import pickle
from pathlib import Path

import pytest
from snapshots import GB, History, frames

import marey

PUBLIC = Path(__file__).parent.parent.parent / "shared/data/snapshots"
LINEAR = frames("torch/nn/modules/linear.py:100:__init__", "train.py:5:build")
FORWARD = frames("model.py:20:forward", "train.py:9:<module>")
BACKWARD = frames("Functions.cpp:0:torch::autograd::generated::MmBackward0::apply(std::vector<at::Tensor>&&)")
ADAM = frames("torch/optim/adam.py:180:_init_group", "train.py:11:<module>")


def training(activation_gb=6):
    history = History()
    history.allocate(2 * GB, LINEAR)
    for step in range(3):
        activation = history.allocate(activation_gb * GB, FORWARD)
        temporary = history.allocate(GB, BACKWARD)
        gradient = history.allocate(2 * GB, BACKWARD)
        history.free(temporary)
        history.free(activation)
        if step == 0:
            history.allocate(4 * GB, ADAM)
        history.free(history.allocate(GB // 2, ADAM))
        history.free(gradient)
    return history


def only_rank(source):
    [rank] = marey.open(source).memory().to_dict()["ranks"]
    return rank


def in_gb(parts):
    return {part["category"]: part["bytes"] / GB for part in parts}


@pytest.mark.parametrize("kept_entries", [1000, 14])
def test_the_peak_is_sorted_by_what_its_blocks_are_for_also_if_the_history_lost_its_start(tmp_path, kept_entries):
    history = training()
    del history.entries[:-kept_entries]
    rank = only_rank(history.write(tmp_path / "a.pickle", 20 * GB))
    expected = {"activations": 6, "optimizer_state": 4, "parameters": 2, "gradients": 2, "temporaries": 1}
    assert in_gb(rank["at_peak"]) == expected
    assert (rank["peak_bytes"], rank["unused_bytes"], rank["peak_at"]["phase"]) == (15 * GB, 5 * GB, "backward")
    assert [rank["by_line"][0][key] for key in ("name", "file", "line")] == ["forward", "model.py", 20]
    # Half the batch halves the activations and the temporaries.
    assert [(saving["kind"], saving["saved_bytes"]) for saving in rank["savings"]] == [("halve_batch", 3.5 * GB)]


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_every_protocol_and_compression_reads_alike(tmp_path, protocol):
    file = tmp_path / "a.gz"
    file.write_bytes(gzip.compress(pickle.dumps(training().snapshot(20 * GB), protocol)))
    assert only_rank(file)["peak_bytes"] == 15 * GB


def test_a_snapshot_without_a_history_gives_what_it_holds(tmp_path):
    file = tmp_path / "a.pickle"
    file.write_bytes(pickle.dumps(training().snapshot(20 * GB)["segments"]))
    assert in_gb(only_rank(file)["at_peak"]) == {"optimizer_state": 4, "parameters": 2}


@pytest.mark.parametrize(
    ("reserved_gb", "settings", "cause", "advice"),
    [
        (12, "", "full", "Hold less"),
        (16, "", "fragmented", "expandable_segments:True"),
        (16, "expandable_segments:True", "fragmented", "Hold less"),
    ],
)
def test_a_full_device_is_told_from_a_fragmented_one(tmp_path, reserved_gb, settings, cause, advice):
    history = training()
    activation = history.allocate(6 * GB, FORWARD)
    history.fail(3 * GB, GB // 10, frames("model.py:31:attend"))
    history.free(activation)
    result = marey.open(history.write(tmp_path / "a.pickle", reserved_gb * GB, settings)).memory()
    failure = result.to_dict()["ranks"][0]["out_of_memory"]
    assert (failure["cause"], failure["requested_bytes"], failure["where"][0]["line"]) == (cause, 3 * GB, 31)
    assert in_gb(failure["held"]) == {"activations": 6, "optimizer_state": 4, "parameters": 2}
    assert str(result).startswith("Out of memory: rank 0 asked for 3.0 GB of GPU 0")
    assert advice in str(result)


def test_the_fullest_of_several_ranks_is_named_with_what_it_has_more_of(tmp_path):
    for rank in range(4):
        training(9 if rank == 2 else 6).write(tmp_path / f"rank{rank}.pickle", 20 * GB)
    result = marey.open(tmp_path).memory().to_dict()
    assert (result["fullest_rank"], result["shown_rank"]) == (2, 2)
    assert "3.0 GB more of activations" in result["why_fullest"]


def test_a_snapshot_keeps_through_an_export_and_is_not_taken_for_a_profile(tmp_path):
    trace = marey.open(training().write(tmp_path / "a.pickle", 20 * GB))
    trace.export(tmp_path / "a.json")
    assert only_rank(tmp_path / "a.json")["at_peak"] == only_rank(tmp_path / "a.pickle")["at_peak"]
    with pytest.raises(marey.Error, match="give it to `marey memory`"):
        trace.analyze()


class Touch:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda snapshot: pickle.dumps(snapshot)[:-200], "damaged or cut short"),
        (lambda snapshot: pickle.dumps(snapshot | {"more": Touch()}), "would run code"),
        (lambda snapshot: pickle.dumps(snapshot | {"segments": 3}), "no list of segments"),
        (lambda _: pickle.dumps({"weights": [1.0]}), "memory snapshots"),
    ],
)
def test_a_cut_or_foreign_pickle_gets_one_message(tmp_path, monkeypatch, spoil, message):
    monkeypatch.chdir(tmp_path)
    Path("a.pickle").write_bytes(spoil(training().snapshot(20 * GB)))
    with pytest.raises(marey.Error, match=message):
        marey.open("a.pickle")
    assert not Path("ran").exists()


@pytest.mark.skipif(not PUBLIC.exists(), reason="the public snapshots are not here")
def test_only_the_plain_loss_is_told_to_fuse():
    plain, fused = (only_rank(PUBLIC / f"{kind}-loss.pickle") for kind in ("plain", "fused"))
    assert (plain["peak_bytes"], fused["peak_bytes"]) == (1_048_584_196, 262_163_464)
    assert "fuse_loss" in [saving["kind"] for saving in plain["savings"]]
    assert "fuse_loss" not in [saving["kind"] for saving in fused["savings"]]
