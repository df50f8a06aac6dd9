"""Brings every rank's history to rank 0 and its verdict back, through a key-value store.

Nothing here waits inside the store: a blocking `get` or `wait` would hold the lock of a client that the job shares.
Calls need no common count either, so one that a rank skips or misses does not spoil the next.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

# TCPStore refuses values above 8 MiB.
_CHUNK_BYTES = 4 << 20
_ABSENT = b"marey: absent"
# Rank 0 stops gathering after this share of the time, so that its verdict finds the others still waiting.
_GATHERING_SHARE = 0.6


class Store(Protocol):
    def set(self, key: str, value: bytes, /) -> None: ...
    def compare_set(self, key: str, expected: bytes, value: bytes, /) -> bytes: ...
    def delete_key(self, key: str, /) -> bool: ...


class _Post(NamedTuple):
    """A message in the store. Its ticket is unique, and names its chunks and the key of its answer."""

    ticket: bytes
    message: bytes


def ask(store: Store, rank: int, history: bytes, deadline: float) -> bytes | None:
    """Sends the history of a rank other than 0, and returns the answer. None if none comes."""
    ticket = _new_ticket()
    # The answer goes last, since that tells rank 0, which may hold the store, that it can leave.
    with _removing(store, _answer_key(ticket)), _posted(store, _question_key(rank), ticket, history):
        for _ in _polls(deadline):
            if (answer := _fetch(store, _answer_key(ticket))) is not None:
                return answer.message
    return None


@contextlib.contextmanager
def answering(
    store: Store, world_size: int, deadline: float
) -> Iterator[tuple[dict[int, bytes], Callable[[bytes], None]]]:
    """For rank 0. Gives the histories that came, by rank, and a function that answers them."""
    questions = _gather_questions(store, world_size, deadline)
    waiting = {_answer_key(question.ticket) for question in questions.values()}
    with contextlib.ExitStack() as posts:

        def answer(message: bytes) -> None:
            ticket = _new_ticket()
            header = posts.enter_context(_stored(store, ticket, message))
            for key in waiting:
                posts.enter_context(_removing(store, key))
                store.set(key, header)

        yield {rank: question.message for rank, question in questions.items()}, answer
        for _ in _polls(deadline):
            # A rank deletes the key of its answer once it has read that.
            waiting = {key for key in waiting if _peek(store, key) is not None}
            if not waiting:
                break


def _gather_questions(store: Store, world_size: int, deadline: float) -> dict[int, _Post]:
    now = time.monotonic()
    questions: dict[int, _Post] = {}
    for _ in _polls(now + (deadline - now) * _GATHERING_SHARE):
        for rank in range(1, world_size):
            if rank not in questions and (question := _fetch(store, _question_key(rank))) is not None:
                questions[rank] = question
        if len(questions) == world_size - 1:
            break
    return questions


def _new_ticket() -> bytes:
    return os.urandom(8).hex().encode()


def _question_key(rank: int) -> str:
    return f"marey/question/{rank}"


def _answer_key(ticket: bytes) -> str:
    return f"marey/answer/{ticket.decode()}"


def _chunk_key(ticket: bytes, index: int) -> str:
    return f"marey/chunk/{ticket.decode()}/{index}"


@contextlib.contextmanager
def _posted(store: Store, key: str, ticket: bytes, message: bytes) -> Iterator[None]:
    with _stored(store, ticket, message) as header, _removing(store, key):
        store.set(key, header)
        yield


@contextlib.contextmanager
def _stored(store: Store, ticket: bytes, message: bytes) -> Iterator[bytes]:
    """Gives the header by which `_fetch` finds the message."""
    starts = range(0, len(message), _CHUNK_BYTES)
    with contextlib.ExitStack() as chunks:
        for index, start in enumerate(starts):
            chunks.enter_context(_removing(store, _chunk_key(ticket, index)))
            store.set(_chunk_key(ticket, index), message[start : start + _CHUNK_BYTES])
        yield b"%s %d" % (ticket, len(starts))


@contextlib.contextmanager
def _removing(store: Store, key: str) -> Iterator[None]:
    try:
        yield
    finally:
        with contextlib.suppress(RuntimeError):  # the store has gone, and its keys with it
            store.delete_key(key)


def _fetch(store: Store, key: str) -> _Post | None:
    """None if nothing is posted there, or if its writer is taking it back."""
    header = _peek(store, key)
    if header is None:
        return None
    ticket, chunk_count = header.split()
    chunks = []
    for index in range(int(chunk_count)):
        chunk = _peek(store, _chunk_key(ticket, index))
        if chunk is None:
            return None
        chunks.append(chunk)
    return _Post(ticket, b"".join(chunks))


def _peek(store: Store, key: str) -> bytes | None:
    """The only read that never blocks. `check` and then `get` would, if the key went in between."""
    value = store.compare_set(key, _ABSENT, _ABSENT)
    return None if value == _ABSENT else value


def _polls(deadline: float) -> Iterator[None]:
    """Yields at once, and then after ever longer pauses until the deadline."""
    pause = 0.002
    yield
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(pause, left))
        pause = min(pause * 1.5, 0.25)
        yield
