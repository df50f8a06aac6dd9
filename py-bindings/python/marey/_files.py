"""Writing a file so that it appears whole or not at all."""

from __future__ import annotations

import contextlib
import os
import uuid
from collections.abc import Iterator
from typing import BinaryIO

from marey._native import Error


@contextlib.contextmanager
def replacing(file: str) -> Iterator[BinaryIO]:
    target = os.path.realpath(file)
    draft = os.path.join(os.path.dirname(target), f".marey-export-{uuid.uuid4().hex}")
    try:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        with open(draft, "wb") as out:
            yield out
        os.replace(draft, target)
    except OSError as error:
        raise Error(f"{file!r} cannot be written: {error.strerror or error}") from None
    finally:
        with contextlib.suppress(OSError):
            os.remove(draft)
