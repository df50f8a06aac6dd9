"""A profiler for distributed PyTorch training."""

from marey._check import check
from marey._diff import diff
from marey._doctor import doctor
from marey._native import VERSION as __version__
from marey._native import Error
from marey._planning.colocate import colocate
from marey._planning.elastic import elastic
from marey._planning.place import place
from marey._planning.predict import predict
from marey._planning.sampler import ElasticSampler
from marey._recording import Recording, record, step
from marey._running import capture, watch
from marey._spans import span
from marey._trace import Trace, open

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
