"""The one way in which marey replaces a function of somebody else's, and puts it back."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

Undo = Callable[[], object]
# Called as `around(original, *args, **kwargs)` in place of the original.
Around = Callable[..., Any]


def wrap(owner: Any, name: str, around: Around) -> Undo:
    """Sends calls of `owner.name` to `around`. Once undone, a wrapper that somebody still holds passes calls on."""
    original = getattr(owner, name)
    is_active = True

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_active:
            return around(original, *args, **kwargs)
        return original(*args, **kwargs)

    put_back = replace(owner, name, wrapper)

    def undo() -> None:
        nonlocal is_active
        is_active = False
        put_back()

    return undo


def replace(owner: Any, name: str, replacement: object) -> Undo:
    """Sets `name` on a module, a class or an object, or in a dictionary of globals."""
    is_globals = type(owner) is dict
    namespace = owner if is_globals else vars(owner)
    assign = owner.__setitem__ if is_globals else functools.partial(setattr, owner)
    remove = owner.__delitem__ if is_globals else functools.partial(delattr, owner)
    # What the owner holds may differ from what it gives: a pybind11 class gives a function that binds to nothing.
    held = namespace.get(name)

    def put_back() -> None:
        # If somebody has wrapped the replacement in turn, their wrapper stays.
        if namespace.get(name) is not replacement:
            return
        if held is None:
            remove(name)
        else:
            assign(name, held)

    assign(name, replacement)
    return put_back
