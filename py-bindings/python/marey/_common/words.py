"""Names and other words that users give."""

from __future__ import annotations

from collections.abc import Iterable

Words = str | Iterable[str] | None


def clean_word(word: object) -> str:
    """Text with no space around it, and no lone surrogate, which the native module would refuse."""
    return str(word).strip().encode(errors="replace").decode()


def split_words(words: str | Iterable[str]) -> list[str]:
    """From a list, or from text with commas. Empty words are left out."""
    is_list = isinstance(words, Iterable) and not isinstance(words, str)
    cleaned = map(clean_word, words if is_list else str(words).split(","))
    return [word for word in cleaned if word]
