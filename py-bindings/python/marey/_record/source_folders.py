"""The folders that Python imports from, to which the collector makes the paths in a trace relative."""

from __future__ import annotations

import os
import sys
import types


def source_folders() -> list[str]:
    """Where the script and the packages lie. An editable package may have its folder outside `sys.path`."""
    folders = {entry for entry in sys.path if isinstance(entry, str)}
    top_level_names = [name for name in list(sys.modules) if "." not in name and name not in sys.stdlib_module_names]
    for name in top_level_names:
        module = sys.modules.get(name)
        if type(module) is not types.ModuleType:
            continue
        # `getattr` would make a lazy module load.
        file = vars(module).get("__file__")
        if isinstance(file, str) and file.endswith("/__init__.py"):
            folders.add(file.rsplit("/", 2)[0])
    # A frame's file is spelled as its folder was, such as `scripts/../model.py`.
    return [*folders, *map(os.path.abspath, folders)]
