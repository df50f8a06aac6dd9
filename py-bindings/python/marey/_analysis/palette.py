"""The colours and the words of the report and the plots. Most colours are Okabe and Ito's, for colour-blind readers."""

from __future__ import annotations

from typing import NamedTuple


class Kind(NamedTuple):
    colour: str
    # The same as in the terminal, where it has the kind.
    words: str
    meaning: str


KINDS = {
    "compute": Kind("#0072b2", "compute", "kernels or, in a job with no GPU, operators"),
    "memory": Kind("#56b4e9", "memory", "copies and memsets"),
    "other_step": Kind("#c3d6e4", "another step", "a rank that is ahead or behind runs the step after or before"),
    "transfer": Kind("#009e73", "transfer", "a collective moves its bytes, once all its members have arrived"),
    "unmatched": Kind("#8a9e3a", "waiting or transfer", "a collective whose other members are not in the trace"),
    "waiting": Kind(
        "#e69f00", "waiting", "a thread sleeps, or a kernel spins, until another rank reaches a collective"
    ),
    "pending": Kind(
        "#f6dfa8",
        "pending",
        "not all members have arrived. That is waiting only while it holds the rank up, and all ranks are recording",
    ),
    "blocked": Kind("#eadfc4", "host blocked", "the host waits for its GPU, or for a collective"),
    "data_loading": Kind("#cc79a7", "data loading", "the host loads a batch, or waits for its loader"),
    "gc": Kind("#f0e442", "gc", "Python's garbage collection"),
    "stall": Kind("#8c564b", "host stall", "the part of the host's time in which it sleeps, as for a file or a lock"),
    "host": Kind("#9aa0ab", "host", "the CPU runs code that computes nothing itself"),
    "launch": Kind("#666c78", "launch", "from asking for a kernel or a collective until it starts"),
    "untraced": Kind("#cfd2d8", "untraced", "the trace does not show what ran"),
    "blame": Kind("#d55e00", "blame", "the waiting of other ranks that began with this one, summed over them"),
}

# By category or pool of memory: its name in words, and the kind whose colour it takes.
MEMORY = {
    "parameters": ("parameters", "compute"),
    "optimizer_state": ("optimizer state", "memory"),
    "other": ("other tensors", "host"),
    "communication_buffers": ("communication buffers", "transfer"),
    "gradients": ("gradients", "data_loading"),
    "gathered_parameters": ("gathered parameters", "unmatched"),
    "activations": ("activations", "waiting"),
    "temporaries": ("temporaries", "blame"),
    "untracked": ("tensors of untracked steps", "untraced"),
    "device_tensors": ("tensors on the GPU", "launch"),
    "host_tensors": ("tensors made on the host", "stall"),
    "process": ("the process on the host", "host"),
    "workers": ("the loader's workers", "waiting"),
}


def colour(kind: str) -> str:
    return KINDS[kind].colour
