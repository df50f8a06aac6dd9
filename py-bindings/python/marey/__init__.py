"""A profiler for distributed PyTorch training."""

from marey._analysis.check import check
from marey._analysis.diff import diff
from marey._analysis.trace import Trace, open
from marey._live.watch import capture, watch
from marey._native import VERSION as __version__
from marey._native import Error
from marey._plan.colocate import colocate
from marey._plan.elastic import elastic
from marey._plan.place import place
from marey._plan.predict import predict
from marey._plan.sampler import ElasticSampler
from marey._record.api import Recording, record, step
from marey._record.doctor import doctor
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
    "open",
    "place",
    "predict",
    "record",
    "span",
    "step",
    "watch",
]
