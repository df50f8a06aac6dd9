import itertools
import json
import random

import generated
import pytest
from commands import command

import marey

HEAVINESS = {
    f"{family} ({size})": base + size / 100 for family, base in [("cnn", 0.1), ("bert", 0.8)] for size in (1, 5, 10, 15)
}
SPEEDS = [
    {"job": job, "partner": partner, "speed": 1 - HEAVINESS[job] * HEAVINESS[partner] / 2}
    for job, partner in itertools.product(HEAVINESS, repeat=2)
]


def test_pairs_that_were_not_measured_are_learned_from_the_rest():
    known = random.Random(0).sample(SPEEDS, 36)
    found = marey.colocate(known).to_dict()
    by_pair = {(pair["job"], pair["partner"]): pair for pair in found["pairs"]}
    for row in SPEEDS:
        pair = by_pair[row["job"], row["partner"]]
        assert pair["source"] == ("measured" if row in known else "learned")
        assert pair["speed"] == pytest.approx(row["speed"], abs=0 if row in known else 0.1)
        assert pair["low"] <= row["speed"] <= pair["high"]
    job, partner = found["next_pair"]
    assert "learned" in (by_pair[job, partner]["source"], by_pair[partner, job]["source"])


def test_heavy_jobs_are_paired_with_light_ones(tmp_path):
    table = tmp_path / "speeds.csv"
    lines = (f"{row['job']};{row['partner']};{row['speed']:.1%}".replace(".", ",") for row in SPEEDS)
    table.write_text("Shared GPUs\nJob;Partner;Speed\n" + "\n".join(lines))
    words = "colocate", table, "--nodes=2", "--gpus-per-node=2"
    found = json.loads(command(*words, "--json", "--plot", tmp_path / "map.html").stdout)
    assert [it["job"][:3] != it["partners"][0][:3] for it in found["assignment"]] == [True] * 8
    assert found["gain"] == pytest.approx(found["total_speed"] / 4 - 1)
    assert "heatmap" in (tmp_path / "map.html").read_text()
    assert command(*words).stdout.count("CUDA_VISIBLE_DEVICES=1  #") == 4


def test_memory_the_cap_and_the_network_decide_who_shares():
    def assign(jobs, **options):
        found = marey.colocate(SPEEDS, jobs=jobs, **options).to_dict()
        return {it["job"]: it for it in found["assignment"]}, found["waiting"]

    two = [{"job": "bert (1)", "memory": "30GB"}, {"job": "bert (5)", "memory": "20GB"}]
    assert assign(two, gpus_per_node=1, memory="80GB")[1] == []
    assert len(assign(two, gpus_per_node=1, memory="40GB")[1]) == 1
    assert len(assign(two, gpus_per_node=1, max_slowdown=1.2)[1]) == 1
    wide = [{"job": job, "gpus": 2, "network_slowdown": 3} for job in ("bert (1)", "cnn (1)", "bert (5)")]
    assert [len(it["nodes"]) for it in assign(wide, nodes=2, gpus_per_node=2)[0].values()] == [1, 1, 1]


def test_solo_traces_give_an_estimate_until_a_shared_run_is_measured(tmp_path):
    for name, slow in ("a", None), ("b", None), ("a-shared", 0):
        generated.write_job(tmp_path / name, 1, 6, slow=slow)
    solo = marey.colocate([tmp_path / "a", tmp_path / "b"])
    pair = solo.to_dict()["pairs"][1]
    assert (pair["job"], pair["partner"], pair["source"]) == ("a", "b", "estimate")
    assert pair["speed"] == pytest.approx(0.56, abs=0.03), "two GPUs that are nine tenths busy"
    assert "has not been checked on shared GPUs" in solo.warnings[0]
    words = "colocate", tmp_path / "a", f"other={tmp_path / 'b'}", "--shared", f"a:other={tmp_path / 'a-shared'}"
    _, measured, mirrored, _ = json.loads(command(*words, "--json").stdout)["pairs"]
    assert (measured["source"], mirrored["source"]) == ("measured", "learned")
    assert measured["speed"] == pytest.approx(0.69, abs=0.03)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{**SPEEDS[1], "speed": 57}], {}, r"speeds\[0\]: the speed of cnn \(1\) beside cnn \(5\) is 57"),
        ([{**SPEEDS[1], "speed": 0}], {}, "must be above 0"),
        (SPEEDS, {"jobs": [{"job": "gpt"}]}, "nothing is known of the job gpt"),
        (SPEEDS, {"nodes": 2}, "needs --gpus-per-node"),
        (SPEEDS, {"gpus_per_node": 2, "max_slowdown": 0.5}, "at least 1"),
        (
            SPEEDS,
            {"gpus_per_node": 2, "memory": "8GB", "jobs": [{"job": "cnn (1)", "memory": "9GB"}]},
            "has only 8.0 GB",
        ),
    ],
)
def test_what_cannot_be_true_is_refused(rows, options, message):
    with pytest.raises(marey.Error, match=message):
        marey.colocate(rows, **options)
