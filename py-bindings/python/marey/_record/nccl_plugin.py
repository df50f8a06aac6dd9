"""Whether NCCL's one place for a profiler plugin is free for marey's.

NCCL takes the plugin that its variable names, in the environment or else in `nccl.conf`. Without one it tries
`libnccl-profiler.so`, and then its network plugin. Setting the variable would displace every one of those.
"""

from __future__ import annotations

import ctypes
import functools
import os
import subprocess
import sys
from collections import ChainMap
from pathlib import Path

VARIABLE = "NCCL_PROFILER_PLUGIN"
# The native module's own soname. NCCL 2.27.3 ignores an absolute path.
NAME = "libnccl-profiler-marey.so"

_SITE_CONFIGURATION = "/etc/nccl.conf"
_PROBE_SECONDS = 10
_NO_PROFILER = 3
_PROBE = f"""
import ctypes, os, sys
try:
    library = ctypes.CDLL(sys.argv[1], os.RTLD_LAZY)
except OSError:
    os._exit({_NO_PROFILER})
os._exit(0 if any(hasattr(library, f"ncclProfiler_v{{version}}") for version in range(1, 33)) else {_NO_PROFILER})
"""


def find_other_plugin() -> str | None:
    """The plugin that has the place, worded as the subject of a sentence. None if the place is free."""
    settings = ChainMap(os.environ, _read_configuration())
    chosen = settings.get(VARIABLE)
    if chosen == NAME:
        return None
    if VARIABLE in os.environ:
        return f"{VARIABLE}={chosen}"
    if chosen:
        return f"{VARIABLE}={chosen} in NCCL's configuration file"
    for library in ["libnccl-profiler.so", *_network_plugins(settings.get("NCCL_NET_PLUGIN"))]:
        if _can_be_found(library) and _has_profiler(library):
            return f"the profiler in {os.path.basename(library)}"
    return None


def _read_configuration() -> dict[str, str]:
    """As NCCL reads it: the user's file comes before the site's, and the first line that sets a variable wins."""
    users_file = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    settings: dict[str, str] = {}
    for path in users_file, _SITE_CONFIGURATION:
        try:
            text = os.fsdecode(Path(path).read_bytes())
        except OSError:
            continue
        for line in text.splitlines():
            name, equals, value = line.partition("=")
            if equals and not line.startswith("#"):
                settings.setdefault(name, value)
    return settings


def _network_plugins(setting: str | None) -> list[str]:
    """The libraries that NCCL_NET_PLUGIN stands for. It lists files, or the ends of their names."""
    if setting is None:
        return ["libnccl-net.so"]
    libraries = []
    for name in setting.split(","):
        if name and name.lower() != "none":
            libraries += [name, f"libnccl-net-{name}.so"]
    return libraries


@functools.cache
def _can_be_found(library: str) -> bool:
    """Has the dynamic loader search for a library without loading it. Its path is fixed when a process starts."""
    try:
        ctypes.CDLL(library, os.RTLD_NOLOAD)
    except OSError as error:
        return "No such file" not in str(error)
    return True


@functools.cache
def _has_profiler(library: str) -> bool:
    """Asks another process, since loading a network plugin may install signal handlers and memory hooks.

    A library that crashes or hangs there may have one, so it keeps its place.
    """
    command = [sys.executable, "-I", "-S", "-c", _PROBE, library]
    try:
        probe = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PROBE_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return True
    return probe.returncode != _NO_PROFILER
