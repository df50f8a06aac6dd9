"""`recording.stragglers()`, inside the job."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from forked import Training, rows, run

import marey
from marey._live import exchange as _exchange

pytestmark = pytest.mark.alone

# A recording leaves the job's id in the store, and a verdict leaves nothing.
JOB_ID_KEYS = 1


def keys():
    """Once every rank is here, and before any goes on."""
    dist.barrier()
    count = dist.distributed_c10d._get_default_store().num_keys()
    dist.barrier()
    return count


def train(training, steps, slow_rank):
    for _ in range(steps):
        with marey.span("load", kind="data_loading"):
            time.sleep(0.08 if dist.get_rank() == slow_rank else 0.01)
        training.steps(1)


def ask_twice(folder):
    training, results, before = Training(torch.nn.parallel.DistributedDataParallel), [], keys()
    with marey.record(folder / str(dist.get_rank())) as recording:
        for slow_rank in 1, 2:
            train(training, 14, slow_rank)
            results.append(recording.stragglers(last=12))
    return [(result.to_dict(), str(result)) for result in results], keys() - before


def test_all_ranks_get_one_verdict_on_the_last_steps_with_no_shared_folder(tmp_path):
    outcomes = run(ask_twice, tmp_path, ranks=3)
    assert outcomes[0].value == outcomes[1].value == outcomes[2].value
    results, keys_left = outcomes[0].value
    for slow_rank, (result, text) in zip((1, 2), results, strict=True):
        assert (result["findings"][0]["ranks"], result["findings"][0]["cause"]) == ([slow_rank], "data_loading")
        assert f"rank {slow_rank}" in text
    assert keys_left == JOB_ID_KEYS
    assert rows(tmp_path / "0", "collectives", step=None) == []


def ask_without(folder, absent):
    training, before = Training(torch.nn.parallel.DistributedDataParallel), keys()
    with marey.record(folder) as recording:
        train(training, 12, slow_rank=1)
        first = None if dist.get_rank() == absent else recording.stragglers(timeout=3).to_dict()
        left = keys() - before
        return first, left, recording.stragglers().to_dict()


def test_a_missing_rank_gives_inconclusive_and_does_not_spoil_the_next_call(tmp_path):
    for absent in 0, 2:
        for rank, outcome in enumerate(run(ask_without, tmp_path / str(absent), absent, ranks=3)):
            first, keys_left, second = outcome.value
            if rank != absent:
                assert first["verdict"] == "inconclusive"
                assert f"rank {absent}" in str(first["warnings"])
            assert (keys_left, second["verdict"]) == (JOB_ID_KEYS, "stragglers")


def ask_a_frozen_store(folder):
    host = torch.tensor(os.getpid())
    dist.broadcast(host, 0)
    with marey.record(folder) as recording:
        if dist.get_rank() == 1:
            os.kill(host.item(), signal.SIGSTOP)
            result = recording.stragglers(timeout=1)
            os.kill(host.item(), signal.SIGCONT)
            return result.to_dict()["verdict"]


def test_a_store_that_does_not_answer_gives_inconclusive(tmp_path):
    assert run(ask_a_frozen_store, tmp_path, ranks=2)[1].value == "inconclusive"


def ask_alone(folder):
    with marey.record(folder) as recording:
        early = recording.stragglers()
        Training().steps(10)
        during = recording.stragglers(last=5)
    return [result.to_dict() for result in (early, during, recording.stragglers())]


def test_a_lone_process_can_ask_at_any_time(tmp_path):
    early, during, after = run(ask_alone, tmp_path).value
    assert (early["verdict"], after["verdict"]) == ("inconclusive", "inconclusive")
    assert [rank["rank"] for rank in during["ranks"]] == [0]
    assert "marey.open" in after["warnings"][0]
    assert early.keys() == during.keys() == after.keys()


def exchange_large_messages(folder):
    message, deadline, answers = os.urandom(9 << 20), time.monotonic() + 60, []
    for store in dist.distributed_c10d._get_default_store(), dist.FileStore(str(folder / "store")), dist.HashStore():
        asking = threading.Thread(target=lambda s=store: answers.append(_exchange.ask(s, 1, message, deadline)))
        asking.start()
        with _exchange.answering(store, 2, deadline) as (histories, answer):
            answer(histories[1][::-1])
        asking.join()
    return [answer == message[::-1] for answer in answers]


def test_messages_above_the_stores_limit_cross_every_kind_of_store(tmp_path):
    assert run(exchange_large_messages, tmp_path, ranks=1)[0].value == [True] * 3
