"""Reads the manual: its pages, their fenced blocks, and the commands and the output in those."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# The first or the last line of an output, where the manual leaves the rest out.
ELLIPSIS = "..."
# A number in the margin of an output, to which the text refers.
MARK = re.compile(r" +[①-⑳]$")
MARK_COLUMN = 82


@dataclass(frozen=True)
class Block:
    page: Path
    position: int
    language: str
    # What follows the language on the fence: the file that the block holds or changes.
    file: str
    text: str

    @property
    def name(self) -> str:
        return f"{self.page.stem}-{self.position}"

    def commands(self) -> list[Command]:
        if self.language == "console":
            entries = re.split(r"^\$ ", self.text, flags=re.M)[1:]
            return [Command(self.page, *entry.split("\n", 1)) for entry in entries]
        return [Command(self.page, line, None) for line in self.text.replace("\\\n", " ").splitlines() if line]

    def side(self, sign: str) -> str:
        """Of a diff, the code before for `-` and after for `+`."""
        return "".join(line[1:] for line in self.text.splitlines(keepends=True) if line[0] in (sign, " "))


@dataclass(frozen=True)
class Command:
    page: Path
    line: str
    # None where the manual shows no output.
    shown: str | None

    def as_it_would_be_shown(self, printed: str) -> str:
        """With as many lines as the manual shows, and with its marks."""
        assert self.shown is not None
        shown_lines, lines = self.shown.splitlines(), [line.rstrip() for line in printed.splitlines()]
        if shown_lines[0] == ELLIPSIS:
            first_word = shown_lines[1].split()[0]
            lines = [ELLIPSIS, *itertools.dropwhile(lambda line: not line.startswith(first_word), lines)]
        if shown_lines[-1] == ELLIPSIS and len(lines) >= len(shown_lines):
            lines = [*lines[: len(shown_lines) - 1], ELLIPSIS]
        marked = []
        for line, shown_line in zip(lines, itertools.chain(shown_lines, itertools.repeat("")), strict=False):
            marked.append(line.ljust(MARK_COLUMN) + shown_line[-1] if MARK.search(shown_line) else line)
        return "\n".join(marked) + "\n"

    def rewrite(self, shown: str) -> None:
        typed = f"$ {self.line}\n"
        self.page.write_text(self.page.read_text().replace(f"{typed}{self.shown}", f"{typed}{shown}"))


def blocks(*languages: str) -> Iterator[Block]:
    """The fenced blocks in these languages, or all of them."""
    for page in PAGES:
        for position, found in enumerate(re.findall(r"^```(\w*) ?(.*?)\n(.*?)^```", page.read_text(), re.M | re.S)):
            if found[0] in languages or not languages:
                yield Block(page, position, *found)


def anchors(page: Path) -> set[str]:
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}
