"""The hooks into PyTorch and the frameworks above it. Only this folder imports torch while a job is recorded.

Each hook is attached by itself, so that one which an unknown torch breaks costs only itself. Hooks report to the
session, and do not decide a step's number or its detail.
"""

from __future__ import annotations

import torch

from marey._record.pytorch import (
    collectives,
    cuda,
    deepspeed,
    interruptions,
    job_id,
    memory,
    modules,
    operators,
    optimizers,
)
from marey._record.session import Session


def attach(session: Session) -> None:
    session.native.add_version("torch", str(torch.__version__))
    gpu = None
    module_names = None
    optimizer_steps = None
    with session.sparing_the_job("operators"):
        operators.attach(session)
    with session.sparing_the_job("module names"):
        module_names = modules.ModuleNames(session)
    with session.sparing_the_job("GPU work"):
        gpu = cuda.attach(session)
    with session.sparing_the_job("collectives"):
        collectives.attach(session, has_gpu=gpu is not None)
    with session.sparing_the_job("the job's id"):
        job_id.attach(session)
    with session.sparing_the_job("optimizer steps"):
        optimizer_steps = optimizers.OptimizerSteps(session, gpu)
    with session.sparing_the_job("compilation, checkpoints and evaluation"):
        interruptions.attach(session)
    with session.sparing_the_job("DeepSpeed"):
        deepspeed.attach(session)
    with session.sparing_the_job("the memory of tensors"):
        memory.TensorLister(session, module_names, () if optimizer_steps is None else optimizer_steps.seen)
    if session.settings.graph and module_names is not None:
        with session.sparing_the_job("the model's graph"):
            # Few jobs ask for it, and it needs more of torch's private modules than the rest.
            from marey._record.pytorch.graph_capture import GraphCapture

            GraphCapture(session, module_names, () if optimizer_steps is None else optimizer_steps.seen)
    session.announce(session.detail)
