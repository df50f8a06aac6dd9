"""Operators and annotations, which the native collector observes once its self-test has passed."""

from __future__ import annotations

import functools

import torch

from marey import _native
from marey._record.pytorch.self_tests import on_fresh_thread
from marey._record.session import Session


def attach(session: Session) -> None:
    if limits := describe_limits():
        session.warn(limits)
    session.on_detail.append(_native.set_operator_detail)

    def stop() -> None:
        # In a forked child the callbacks stay, idle: removing them takes a lock that a lost thread may hold.
        if session.is_recording:
            _native.set_operator_detail("off")

    session.undo_at_end(stop)


@functools.cache
def describe_limits() -> str | None:
    """What this torch does not let marey read. Raises if operators cannot be recorded at all."""
    features = [
        "shapes",
        "the modules of backward operators",
        "an exact pairing of Gloo's work with its calls",
        "the types and arguments that FLOPs are counted from",
    ]
    lacking = [feature for feature, is_found in zip(features, on_fresh_thread(_self_test), strict=True) if not is_found]
    if not lacking:
        return None
    return f"torch {torch.__version__} is laid out in an unknown way; the trace lacks {', '.join(lacking)}"


def _self_test() -> list[bool]:
    """Multiplies and sums tensors of telling shapes, for the collector to find in what PyTorch hands its callbacks."""
    a = torch.ones(3, 5, 7, dtype=torch.float32, device="cpu", requires_grad=True)
    b = torch.ones(1, 1, 1, 3, 5, 7, dtype=torch.float64, device="cpu")
    for _ in range(11):  # so that the sequence number is no value that other fields are likely to hold
        a.mul(b)
    sequence = torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]
    return _native.self_test(sequence, [a._cdata, b._cdata], lambda: (a.mul(b), b.sum([3, 5], keepdim=True)))
