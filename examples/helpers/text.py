"""Text: a file of the user's, or what ships with Python."""

import json
import os
import pydoc_data.topics
import re
import unicodedata
from pathlib import Path

from helpers.cli import fail


def read_text(file: Path) -> str:
    """Read UTF-8, UTF-16 or UTF-32, with any line ending."""
    try:
        data = file.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        fail(f"{file} cannot be read ({error.strerror}). Give the path of a text file.")
    except UnicodeDecodeError as error:
        fail(f"{file} is not {error.encoding.upper()} text: see byte {error.start}. Save it as UTF-8.")
    if "\0" in text:
        fail(f"{file} holds NUL bytes, so it is not text. Give a text file.")
    if not text.strip():
        fail(f"{file} is empty. Give a file with some text.")
    return unicodedata.normalize("NFC", re.sub(r"\r\n?", "\n", text))


def python_manual() -> str:
    """Return the language reference, as `help()` shows it."""
    return "\n\n\n".join(pydoc_data.topics.topics.values())


def python_source() -> str:
    """Return the top-level modules of the standard library."""
    files = sorted(Path(os.__file__).parent.glob("[a-z]*.py"))
    return "\n".join(file.read_text("utf-8", errors="replace") for file in files)


def split_words(text: str) -> list[str]:
    """Return the runs of letters, in lower case. Many scripts write vowels as combining marks, so those count."""
    gaps = {ord(char): " " for char in set(text) if unicodedata.category(char)[0] not in "LM"}
    # Format marks, such as a soft hyphen or a joiner, stand inside a word. Only the zero-width space ends one.
    inside = {ord(char): None for char in set(text) - {"\u200b"} if unicodedata.category(char) == "Cf"}
    return unicodedata.normalize("NFC", text.translate(gaps | inside)).lower().split()


def split_sections(text: str) -> list[str]:
    """Return the parts between which two lines or more are blank, with a line for each paragraph.

    A paragraph is kept once. A repeated one could be both trained on and held out.
    """
    sections: dict[int, list[str]] = {}
    seen = {""}
    for number, section in enumerate(re.split(r"\n\s*\n\s*\n", text)):
        for paragraph in (" ".join(part.split()) for part in re.split(r"\n\s*\n", section)):
            if paragraph not in seen:
                seen.add(paragraph)
                sections.setdefault(number, []).append(paragraph)
    return ["\n".join(paragraphs) for paragraphs in sections.values()]
