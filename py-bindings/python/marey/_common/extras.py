"""The packages that only some of marey needs."""

from __future__ import annotations

import importlib
from types import ModuleType

from marey._native import Error


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(error.name or module, extra, purpose) from None


def missing_extra(module: str, extra: str, purpose: str) -> Error:
    """`purpose` is the subject of the message."""
    return Error(f"{purpose} needs {module}; install it with: pip install 'marey[{extra}]'")
