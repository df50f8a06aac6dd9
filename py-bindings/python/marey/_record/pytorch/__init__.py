"""The hooks into PyTorch. Each is attached by itself, so that one which an unknown torch breaks costs only itself."""

from __future__ import annotations

import torch

from marey._record.pytorch import collectives, cuda, interruptions, modules, operators, optimizers, store
from marey._record.session import Session


def attach(session: Session) -> None:
    session.native.add_version("torch", str(torch.__version__))
    gpu = names = steps = None
    with session.sparing_the_job("operators"):
        operators.attach(session)
    with session.sparing_the_job("module names"):
        names = modules.ModuleNames(session)
    with session.sparing_the_job("GPU work"):
        gpu = cuda.attach(session)
    with session.sparing_the_job("collectives"):
        collectives.attach(session, gpu)
    with session.sparing_the_job("the job's id"):
        store.attach(session)
    with session.sparing_the_job("optimizer steps"):
        steps = optimizers.OptimizerSteps(session, gpu)
    with session.sparing_the_job("compilation, checkpoints and evaluation"):
        interruptions.Interruptions(session)
    if session.settings.graph and names is not None:
        with session.sparing_the_job("the model's graph"):
            from marey._record.pytorch.graph import GraphCapture

            GraphCapture(session, names, () if steps is None else steps.seen)
    session.announce(session.detail)
