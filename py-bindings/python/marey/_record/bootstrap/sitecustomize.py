"""`marey record` puts this folder first on PYTHONPATH, so every Python that its command starts runs this file."""

import importlib.machinery
import importlib.util
import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    try:
        _run_shadowed_sitecustomize()
    finally:
        if sys.version_info[:2] >= (3, 10):  # noqa: UP036 (the command may start any Python)
            _arm(package=os.path.dirname(os.path.dirname(here)))


def _run_shadowed_sitecustomize() -> None:
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _arm(package: str) -> None:
    try:
        # The job's Python may not have marey installed. One build serves every Python, so it borrows this copy.
        spec = importlib.util.spec_from_file_location("marey", os.path.join(package, "__init__.py"))
        if "marey" not in sys.modules and spec is not None and spec.loader is not None:
            module = sys.modules["marey"] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        importlib.import_module("marey._record.autostart").arm()
    except Exception as error:
        sys.modules.pop("marey", None)
        sys.stderr.write(f"marey: {sys.executable} runs unrecorded: {error}\n")


_start()
