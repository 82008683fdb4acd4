"""A text as a vocabulary and batches of skip-grams."""

from collections import Counter
from pathlib import Path

import numpy as np

from helpers.cli import fail, saving
from helpers.text import split_words

WINDOW, NEGATIVES = 5, 5


class Corpus:
    def __init__(self, text: str, min_count: int) -> None:
        words = split_words(text)
        counts = {word: n for word, n in Counter(words).most_common() if n >= min_count}
        if len(counts) < 2:
            fail(f"Fewer than two words occur {min_count} times or more. Give a longer text, or lower --min-count.")
        self.words = list(counts)
        self.index = {word: i for i, word in enumerate(counts)}
        self.tokens = np.array([self.index[word] for word in words if word in counts], np.int32)
        self._shares = np.array(list(counts.values())) / len(self.tokens)

    def epoch(self, rng: np.random.Generator) -> np.ndarray:
        """Return shuffled rows of ids: a word, a word near it, and `NEGATIVES` random words."""
        # Common words are thinned out, which widens the window around the rare.
        tokens = self.tokens[rng.random(len(self.tokens)) < np.sqrt(1e-3 / self._shares[self.tokens])]
        tokens = tokens if len(tokens) > 1 else self.tokens
        pairs = np.concatenate([np.stack([tokens[:-gap], tokens[gap:]], axis=1) for gap in range(1, WINDOW + 1)])
        pairs = rng.permuted(pairs[rng.permutation(len(pairs))], axis=1)
        noise = self._shares**0.75
        negatives = rng.choice(len(noise), (len(pairs), NEGATIVES), p=noise / noise.sum())
        return np.hstack([pairs, negatives], dtype=np.int32)

    def save(self, file: Path, vectors: np.ndarray) -> None:
        lines = (f"{word} {' '.join(f'{x:.6g}' for x in row)}\n" for word, row in zip(self.words, vectors, strict=True))
        with saving(file):
            file.write_text(f"{len(vectors)} {vectors.shape[1]}\n{''.join(lines)}", "utf-8")

    def neighbours(self, vectors: np.ndarray, word: str, count: int = 6) -> list[str]:
        """Return the other words whose vectors are at the smallest angle to that of `word`."""
        unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        ranked = np.argsort(-(unit @ unit[self.index[word]]))
        return [self.words[i] for i in ranked[: count + 1] if i != self.index[word]][:count]
