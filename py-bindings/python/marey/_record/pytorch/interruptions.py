"""Compilation, checkpoints and evaluation, in PyTorch itself and in the frameworks above it."""

from __future__ import annotations

import contextlib
import functools
import io
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from marey import _native
from marey._record.session import Session
from marey._record.settings import SpanKind
from marey._record.spans import Span
from marey._record.tracers import is_compiling

_MOST_NOTED = 1000


class Interruptions:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._compilation: Span | None = None
        self._is_evaluation_named = any(kind == "evaluation" for kind, _ in session.settings.spans)
        # By id, when each model was put into eval mode in this step; and when each pass over a loader began since.
        self._evaluating: dict[int, int] = {}
        self._passes: list[tuple[int, weakref.ref[object]]] = []
        session.after_mark.append(self._forget_evaluation)
        session.when_each_imported(_HOOKS, self._wrap_functions_of)

    def _wrap_functions_of(self, module: str) -> None:
        for path, hook in _HOOKS[module].items():
            *owners, name = path.split(".")
            if callable(hook):
                around = functools.partial(hook, self)
            else:
                around = functools.partial(self._in_span, hook, path.replace("._", ".").lstrip("_"))
            # Each is in only some versions.
            with contextlib.suppress(AttributeError):
                self._session.wrap(functools.reduce(getattr, owners, sys.modules[module]), name, around)

    def _in_span(self, kind: SpanKind, name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._is_evaluation_named |= kind == "evaluation"
        with Span(name, kind):
            return original(*args, **kwargs)

    def _around_writer(self, original: Callable[..., Any], target: object, *args: Any, **kwargs: Any) -> Any:
        @contextlib.contextmanager
        def saving() -> Iterator[Any]:
            with Span("torch.save", "checkpoint"), original(target, *args, **kwargs) as writer:
                yield writer

        # Saving into memory is how tensors get copied and sent.
        return original(target, *args, **kwargs) if isinstance(target, io.BytesIO) else saving()

    def _begin_compiling(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # Such as 3/1, for the second compilation of the fourth frame.
        identity = str(getattr(args[0], "compile_id", "")) if args else ""
        is_again = identity.partition("/")[2].partition("_")[0] not in ("", "0")
        self._compilation = Span(f"torch.compile {identity}".strip(), "recompilation" if is_again else "compilation")
        self._compilation._begin()
        return original(*args, **kwargs)

    def _end_compiling(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._compilation is not None:
            self._compilation._end()
        return original(*args, **kwargs)

    def _around_eval(self, original: Callable[..., Any], model: object, /, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling() and not self._is_evaluation_named and len(self._evaluating) < _MOST_NOTED:
            self._evaluating.setdefault(id(model), _native.now() or 0)
        return original(model, *args, **kwargs)

    def _around_loader(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not self._evaluating or len(self._passes) >= _MOST_NOTED:
            return original(*args, **kwargs)
        began, iterator = _native.now() or 0, original(*args, **kwargs)
        with contextlib.suppress(TypeError):  # not every iterator can be referred to weakly
            self._passes.append((began, weakref.ref(iterator)))
        return iterator

    def _around_train(self, original: Callable[..., Any], model: object, /, *args: Any, **kwargs: Any) -> Any:
        """Evaluation is a pass over a loader between `eval()` and `train()`, with no step in it."""
        is_training = args[0] if args else kwargs.get("mode", True)
        if is_training is True and not is_compiling() and (since := self._evaluating.pop(id(model), 0)):
            # A loader that has only given its first batch is the next epoch's, in a loop that calls train() itself.
            starts = [at for at, iterator in self._passes if at >= since and getattr(iterator(), "_num_yielded", 2) > 1]
            if starts:
                self._forget_evaluation()
                _native.span_since(starts[0], "eval mode", "evaluation")
        return original(model, *args, **kwargs)

    def _forget_evaluation(self) -> None:
        self._evaluating.clear()
        self._passes.clear()

    def _resume_trainer(
        self, original: Callable[..., Any], handler: Any, args: Any, state: Any, *rest: Any, **kwargs: Any
    ) -> Any:
        with self._session.sparing_the_job("the Trainer's step numbers"):
            self._session.resume_at(int(state.global_step))
        return original(handler, args, state, *rest, **kwargs)

    def _resume_lightning(self, original: Callable[..., Any], loop: Any, *args: Any, **kwargs: Any) -> Any:
        with self._session.sparing_the_job("Lightning's step numbers"):
            # global_step counts each of several optimizers.
            if not self._session.has_finished_step:
                self._session.resume_at(int(loop.global_step) // max(1, len(loop.trainer.optimizers)))
        return original(loop, *args, **kwargs)


# By module and function: the kind of span that a call is, or what to call instead. Inner functions where possible,
# since the job may have imported the public ones by name already.
_HOOKS: dict[str, dict[str, SpanKind | Callable[..., Any]]] = {
    "torch.serialization": {"_open_zipfile_writer": Interruptions._around_writer},
    "torch.distributed.checkpoint": {"async_save": "checkpoint"},
    "torch.distributed.checkpoint.state_dict_saver": {"_save_state_dict": "checkpoint"},
    "torch.distributed.checkpoint.staging": {"DefaultStager.stage": "checkpoint"},
    "torch._dynamo.callback": {
        "callback_handler.run_start_callbacks": Interruptions._begin_compiling,
        "callback_handler.run_end_callbacks": Interruptions._end_compiling,
    },
    "torch.nn": {"Module.eval": Interruptions._around_eval, "Module.train": Interruptions._around_train},
    "torch.utils.data": {"DataLoader.__iter__": Interruptions._around_loader},
    "safetensors.torch": {"save_file": "checkpoint"},
    "accelerate.accelerator": {"Accelerator.save_state": "checkpoint"},
    "transformers.trainer": {"Trainer._save_checkpoint": "checkpoint", "Trainer.evaluate": "evaluation"},
    "transformers.trainer_callback": {"CallbackHandler.on_train_begin": Interruptions._resume_trainer},
}
for _package in "lightning.pytorch", "pytorch_lightning":
    _HOOKS[f"{_package}.trainer.trainer"] = {"Trainer.save_checkpoint": "checkpoint"}
    _HOOKS[f"{_package}.loops.evaluation_loop"] = {"_EvaluationLoop.run": "evaluation"}
    _HOOKS[f"{_package}.loops.training_epoch_loop"] = {"_TrainingEpochLoop.run": Interruptions._resume_lightning}
