"""`marey.explain`: the rules' entries in the manual. Each comes from the top of its rule's file."""

from __future__ import annotations

import difflib
import json
import textwrap
from typing import TYPE_CHECKING, Any, NamedTuple

from marey import _native
from marey._analysis.results import Result

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_WIDTH = 80
_TITLES = {"bottleneck": "Bottlenecks, which slow all ranks", "straggler": "Causes of a straggler"}


class Entry(NamedTuple):
    kind: str
    # `bottleneck` or `straggler`.
    topic: str
    # What is wrong, and what to do about it.
    text: str
    # The lines of the fix, each of which begins with `-`, `+` or a space.
    diff: list[str]
    # How the rule finds and prices its cause.
    details: str

    def code(self, sign: str) -> str:
        """The code before the fix for `-`, and after it for `+`."""
        return "\n".join(line[1:] for line in self.diff if line[0] in (sign, " "))


class Explanation(Result):
    """What some kinds of bottleneck or causes of a straggler mean, and how to fix them."""

    def _draw(self, figure: Figure, content: dict[str, Any]) -> None:
        raise _native.Error("an explanation has no figures to plot; print it")


def explain(*kinds: str) -> Explanation:
    """Say what these kinds of bottleneck or causes of a straggler mean, with code before and after the fix.

    The kinds are those that `analyze` names, such as `"input_pipeline"`. With none, the text lists them all.
    """
    known = entries()
    chosen = [entry for kind in dict.fromkeys(map(str, kinds)) for entry in _entries_of(kind, known)] or known
    text = "\n\n".join(map(_entry_text, chosen)) if kinds else _list_text(known)
    return Explanation(json.dumps({"entries": list(map(_entry_json, chosen)), "warnings": []}), text)


def entries() -> list[Entry]:
    """The bottlenecks and then the causes of stragglers, each in alphabetical order."""
    bottlenecks = [_parse(comment, "bottleneck") for comment in _native.BOTTLENECK_ENTRIES]
    return bottlenecks + [_parse(comment, "straggler") for comment in _native.STRAGGLER_ENTRIES]


def _parse(comment: str, topic: str) -> Entry:
    opening, _, rest = comment.partition("```diff\n")
    diff, _, details = rest.partition("```\n")
    kind, _, text = opening.partition(": ")
    return Entry(kind.strip("`"), topic, " ".join(text.split()), diff.splitlines(), " ".join(details.split()))


def _entries_of(kind: str, known: list[Entry]) -> list[Entry]:
    found = [entry for entry in known if entry.kind == kind]
    if found:
        return found
    alike = difflib.get_close_matches(kind.lower(), {entry.kind for entry in known}, n=1, cutoff=0.5)
    guess = f"did you mean {alike[0]}? " if alike else ""
    raise _native.Error(f"there is no bottleneck or cause of the kind {kind!r}; {guess}`marey explain` lists them all")


def _entry_json(entry: Entry) -> dict[str, str]:
    words = {"kind": entry.kind, "topic": entry.topic, "text": entry.text, "details": entry.details}
    return words | {"before": entry.code("-"), "after": entry.code("+")}


def _entry_text(entry: Entry) -> str:
    role = "a bottleneck" if entry.topic == "bottleneck" else "a cause of a straggler"
    parts = [
        f"{entry.kind}, {role}\n{_wrapped(entry.text, '  ')}",
        f"  Before:\n{textwrap.indent(entry.code('-'), '    ')}\n  After:\n{textwrap.indent(entry.code('+'), '    ')}",
        _wrapped(entry.details, "  "),
    ]
    return "\n\n".join(parts)


def _list_text(known: list[Entry]) -> str:
    column = max(len(entry.kind) for entry in known) + 2
    lines = []
    for topic, title in _TITLES.items():
        lines.append(f"{title}:")
        for entry in known:
            if entry.topic == topic:
                problem = entry.text.partition(". ")[0]
                lines.append(_wrapped(f"{problem}.", f"  {entry.kind:<{column}}"))
        lines.append("")
    return "\n".join([*lines, "`marey explain KIND` shows the fix, with code before and after."])


def _wrapped(text: str, lead: str) -> str:
    return textwrap.fill(
        text,
        _WIDTH,
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_long_words=False,
        break_on_hyphens=False,
    )
