"""The packages that only some of marey needs."""

from __future__ import annotations

import importlib
from types import ModuleType

from marey._native import Error


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """`purpose` is the subject of the message that says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Error(f"{purpose} needs {error.name or module}; install it with: pip install 'marey[{extra}]'") from None
