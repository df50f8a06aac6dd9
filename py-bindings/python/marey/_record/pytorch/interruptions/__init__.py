"""What interrupts training: compilation, checkpoints, evaluation, starting a loader, and resuming at a later step.

Each file lists the functions that it wraps, in PyTorch and in the frameworks above it, as `Hook`s. No framework is
imported here: its functions are wrapped when the job imports it.
"""

from __future__ import annotations

from marey._record.pytorch.interruptions import checkpoints, compilation, evaluation, loaders, resuming
from marey._record.pytorch.interruptions.hooks import install
from marey._record.session import Session


def attach(session: Session) -> None:
    install(
        session,
        [
            *checkpoints.hooks(),
            *compilation.hooks(),
            *evaluation.hooks(session),
            *loaders.hooks(session),
            *resuming.hooks(session),
        ],
    )
