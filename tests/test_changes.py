import time

import forked
import generated
import pytest
from commands import command

import marey


def load_slowly(folder, seconds):
    with marey.record(folder, detail="light", batch_size=int(seconds * 1000)):
        for _ in range(30):
            with marey.span("load", "data_loading"):
                time.sleep(seconds)
            marey.step()


@pytest.mark.alone
def test_a_restart_that_is_slower_is_found_across_attempts(tmp_path):
    for seconds in 0.01, 0.05:
        forked.run(load_slowly, tmp_path, seconds)
    (change,) = marey.open(tmp_path).analyze().to_dict()["changes"]
    assert (change["attempt"], change["step"], change["cause"]) == (1, 1, "data_loading")
    assert change["text"].endswith("the batch size went from 10 to 50")
    assert "Changed: since attempt 1 began" in command("analyze", tmp_path).stdout
    assert marey.open(tmp_path).analyze(steps="5:").to_dict()["changes"] == []
    assert marey.open(tmp_path, attempt=0).analyze().to_dict()["changes"] == []


def test_one_bad_step_is_no_change(tmp_path):
    generated.write_job(tmp_path, 2, 60, slow=1, worst_step=30)
    assert marey.open(tmp_path).analyze().to_dict()["changes"] == []
