"""What each colour means, in the report and in plots. Most are from Okabe and Ito, for colour-blind readers."""

from __future__ import annotations

# By kind: its colour, and its name in words.
KINDS = {
    "compute": ("#0072b2", "compute"),
    "memory": ("#56b4e9", "copies"),
    "transfer": ("#009e73", "transfer"),
    "unmatched": ("#8a9e3a", "waiting or transfer"),
    "waiting": ("#e69f00", "waiting"),
    "blocked": ("#eadfc4", "host waits for its GPU"),
    "data_loading": ("#cc79a7", "data loading"),
    "gc": ("#f0e442", "garbage collection"),
    "stall": ("#8c564b", "stall"),
    "host": ("#9aa0ab", "host"),
    "launch": ("#666c78", "launches"),
    "untraced": ("#cfd2d8", "untraced"),
    "blame": ("#d55e00", "blame"),
}


def colour(kind: str) -> str:
    return KINDS[kind][0]
