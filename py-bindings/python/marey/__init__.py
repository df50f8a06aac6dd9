"""A profiler for distributed PyTorch training."""

import importlib
from typing import TYPE_CHECKING

from marey._native import VERSION as __version__
from marey._native import Error
from marey._record.api import Recording, record, step
from marey._record.spans import span

__all__ = [
    "ElasticSampler",
    "Error",
    "Recording",
    "Trace",
    "__version__",
    "capture",
    "check",
    "colocate",
    "diff",
    "doctor",
    "elastic",
    "explain",
    "get_include",
    "layouts",
    "log_to",
    "open",
    "place",
    "predict",
    "record",
    "span",
    "step",
    "watch",
]

# Every process of a recorded job imports this file, so the other names load when they are first used. Those above do
# not wait: a job may first use them in a signal handler or under a tracer, where nothing should be imported.
if TYPE_CHECKING:
    from marey._analysis.check import check
    from marey._analysis.diff import diff
    from marey._analysis.explain import explain
    from marey._analysis.trace import Trace, open
    from marey._live.capture import capture
    from marey._live.watch import watch
    from marey._plan.colocate import colocate
    from marey._plan.elastic import elastic
    from marey._plan.layouts import layouts
    from marey._plan.place import place
    from marey._plan.predict import predict
    from marey._plan.sampler import ElasticSampler
    from marey._record.callbacks import log_to
    from marey._record.doctor import doctor
    from marey._record.injection import get_include
else:
    _MODULE_BY_NAME = {
        "check": "marey._analysis.check",
        "diff": "marey._analysis.diff",
        "explain": "marey._analysis.explain",
        "Trace": "marey._analysis.trace",
        "open": "marey._analysis.trace",
        "capture": "marey._live.capture",
        "watch": "marey._live.watch",
        "colocate": "marey._plan.colocate",
        "elastic": "marey._plan.elastic",
        "layouts": "marey._plan.layouts",
        "place": "marey._plan.place",
        "predict": "marey._plan.predict",
        "ElasticSampler": "marey._plan.sampler",
        "doctor": "marey._record.doctor",
        "get_include": "marey._record.injection",
        "log_to": "marey._record.callbacks",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module 'marey' has no attribute {name!r}")
        value = getattr(importlib.import_module(_MODULE_BY_NAME[name]), name)
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
