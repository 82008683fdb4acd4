"""Pairs of a query and its document: the functions of Python's standard library, or a JSON Lines file."""

import ast
import json
import os
import re
import sys
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from helpers.cli import fail
from helpers.pretrained import Encoder
from helpers.text import read_text

Tokens = tuple[int, ...]


class Pair(NamedTuple):
    query: str
    document: str
    group: str  # A group is trained on or held out whole.


def python_functions() -> Iterator[Pair]:
    """The query is the first sentence of a docstring, and the document is the function's code without it."""
    for file in sorted(Path(os.__file__).parent.glob("[a-z]*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.FunctionDef) and len(node.body) > 1 and (docstring := ast.get_docstring(node)):
                sentence = re.split(r"(?<=[.!?])\s", " ".join(docstring.split("\n\n")[0].split()))[0]
                node.body = node.body[1:]
                if len(sentence.split()) >= 4:
                    yield Pair(sentence, ast.unparse(node), file.stem)


def read_pairs(file: Path) -> Iterator[Pair]:
    remedy = 'Write one object on each line, such as {"query": "...", "document": "..."}.'
    for number, line in enumerate(read_text(file).split("\n"), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            fail(f"{file}, line {number}, is not JSON ({error.msg} at column {error.colno}). {remedy}")
        for name in ("query", "document"):
            if not (isinstance(record, dict) and isinstance(record.get(name), str) and record[name].strip()):
                fail(f'{file}, line {number}, has no text under "{name}". {remedy}')
            try:
                record[name].encode()
            except UnicodeEncodeError as error:
                half = ascii(error.object[error.start])
                fail(f"{file}, line {number}, has half a surrogate pair, {half}. Remove it, or restore its other half.")
        yield Pair(record["query"], record["document"], record["document"])


class Split(NamedTuple):
    """Tokens, padded with -1. No text is there twice, or a right answer would be taught, or counted, as a wrong one."""

    queries: np.ndarray
    documents: np.ndarray
    answers: np.ndarray  # For each query, its row of `documents`.


def split_pairs(pairs: Sequence[Pair], encode: Encoder, length: int) -> tuple[Split, Split]:
    """Return the pairs to train on, and those of a fifth of the groups. A query keeps its first document."""

    def tokens(text: str, length: int) -> Tokens:
        ids = encode(text)
        return (*ids[:-1][: length - 1], ids[-1], *[-1] * (length - len(ids)))  # The last token marks the end.

    groups = sorted({pair.group for pair in pairs}, key=lambda group: (zlib.crc32(group.encode()), group))
    held_out, parts, sides, queries = set(groups[::5]), ([], []), {}, set()
    for pair in pairs:
        query, document = tokens(pair.query, max(length // 2, 2)), tokens(pair.document, length)
        if query not in queries:
            queries.add(query)
            parts[sides.setdefault(document, pair.group in held_out)].append((query, document))

    whole_queries, whole_documents = {pair.query for pair in pairs}, {pair.document for pair in pairs}
    merged = (
        len(whole_queries) - len(queries) + len(whole_documents) - len({tokens(x, length) for x in whole_documents})
    )
    cut = f"{merged} texts equal another once they are cut into tokens, with --max-length {length}. Raise it."
    if any(len({document for _, document in part}) < 2 for part in parts):
        few = f"{len(sides)} different documents are too few to train on some and hold some out."
        fail(f"{few} {cut if merged else 'Give 10 or more.'}")
    if len(queries) < len(pairs):
        print(f"{len(pairs) - len(queries):,} pairs repeat an earlier query, and are left out", file=sys.stderr)
    if merged > len(pairs) // 10:
        print(f"warning: {cut}", file=sys.stderr)
    return _indexed(parts[False]), _indexed(parts[True])


def _indexed(pairs: Sequence[tuple[Tokens, Tokens]]) -> Split:
    rows: dict[Tokens, int] = {}
    answers = [rows.setdefault(document, len(rows)) for _, document in pairs]
    return Split(*(np.array(x, np.int32) for x in ([query for query, _ in pairs], list(rows), answers)))
