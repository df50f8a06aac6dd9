"""Targets that name a function or a method."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Generator
from types import ModuleType
from typing import Any

from marey._record import patching
from marey._record.failures import reraise_if_the_jobs, tell
from marey._record.targets.scopes import Scope
from marey._record.tracers import disguise, hide_from_compiler, is_compiling


def follow_function(module: object, path: str, scope: Scope, *, name: str, undo: list[patching.Undo]) -> None:
    """Puts `scope` around each call of `function` or `Class.method` in a module, or in a dictionary of globals.

    A failure gives a message, which calls the target `name`.
    """
    try:
        namespace = module if isinstance(module, dict) else vars(module)
        global_name, *attributes = path.split(".")
        if global_name not in namespace:
            raise AttributeError(f"the module has no {global_name}")
        if attributes:
            owner = functools.reduce(getattr, attributes[:-1], namespace[global_name])
            undo.append(_patch_method(owner, attributes[-1], scope))
        else:
            _patch_global(namespace, global_name, scope, undo)
    except Exception as error:
        reraise_if_the_jobs(error)
        tell(f"{name} cannot be followed ({type(error).__name__}: {error})")


def _patch_method(owner: Any, name: str, scope: Scope) -> patching.Undo:
    method = inspect.getattr_static(owner, name) if isinstance(owner, type) else getattr(owner, name)
    if isinstance(method, staticmethod | classmethod):
        return patching.replace(owner, name, type(method)(_in_scope(method.__func__, scope)))
    return patching.replace(owner, name, _in_scope(method, scope))


def _patch_global(namespace: dict[str, Any], name: str, scope: Scope, undo: list[patching.Undo]) -> None:
    original = namespace[name]
    wrapper = _in_scope(original, scope)
    # `from module import function` may have run already, in any module and under any name.
    other_namespaces = [vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType]
    for holder in [namespace, *other_namespaces]:
        for alias, value in list(holder.items()):
            if value is original:
                undo.append(patching.replace(holder, alias, wrapper))


def _in_scope(function: Any, scope: Scope) -> Callable[..., Any]:
    # Other callables, such as a cache or a property, have more to them than a wrapper would pass on.
    if not (inspect.isfunction(function) or inspect.ismethod(function) or inspect.isbuiltin(function)):
        raise TypeError(
            f"it is a {type(function).__name__}, not a plain function; name a method, or a function that it calls"
        )

    # A disguised wrapper can use no global. TorchScript would take these for the function's own names, so they are
    # unlike any.
    marey_function = function
    marey_scope = scope
    marey_is_compiling = is_compiling
    marey_each_item = _EachItem

    def call(*args: Any, **kwargs: Any) -> Any:
        if marey_is_compiling():
            return marey_function(*args, **kwargs)
        with marey_scope():
            return marey_function(*args, **kwargs)

    def generate(*args: Any, **kwargs: Any) -> Any:
        if marey_is_compiling():
            return (yield from marey_function(*args, **kwargs))
        return (yield from marey_each_item(marey_function(*args, **kwargs), marey_scope))

    async def await_call(*args: Any, **kwargs: Any) -> Any:
        with marey_scope():
            return await marey_function(*args, **kwargs)

    wrapper: Callable[..., Any] = call
    if inspect.isgeneratorfunction(function):
        wrapper = generate
    elif inspect.iscoroutinefunction(function):
        wrapper = await_call
    return hide_from_compiler(disguise(wrapper, function), with_callees=False)


class _EachItem:
    """Enters the scope for each item, since a generator does its work when it is asked for one, not when called."""

    def __init__(self, generator: Generator[Any, Any, Any], scope: Scope) -> None:
        self._generator = generator
        self._scope = scope
        self.throw = generator.throw
        self.close = generator.close

    def __iter__(self) -> _EachItem:
        return self

    def __next__(self) -> Any:
        return self.send(None)

    def send(self, value: object) -> Any:
        with self._scope():
            return self._generator.send(value)
