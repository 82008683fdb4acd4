"""Labelled images: the UCI digits that ship with scikit-learn, or a folder of IDX files such as Fashion-MNIST."""

import gzip
import math
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from helpers.cli import fail

DATA_HELP = "a folder of IDX files, such as Fashion-MNIST's (default: scikit-learn's digits)"


class Images(NamedTuple):
    pixels: np.ndarray  # (n, height, width), from 0 to 1.
    labels: np.ndarray


def load_images(folder: Path | None) -> tuple[Images, Images]:
    """Return the training and the held-out images."""
    if folder is None:
        digits = load_digits()
        parts = train_test_split(np.arange(len(digits.target)), test_size=1 / 3, stratify=digits.target, random_state=0)
        train, held_out = (Images(np.float32(digits.images[i] / 16), np.int32(digits.target[i])) for i in parts)
        return train, held_out
    if not folder.is_dir():
        fail(f"--data {folder} is not a folder. Give one that holds train-images-idx3-ubyte.gz and its three siblings.")
    train, held_out = (_read_split(folder, split) for split in ("train", "t10k"))
    if train.pixels.shape[1:] != held_out.pixels.shape[1:]:
        fail(f"{folder} has train images of {train.pixels.shape[1:]} and t10k images of {held_out.pixels.shape[1:]}.")
    return train, held_out


def _read_split(folder: Path, split: str) -> Images:
    pixels, labels = _read_idx(folder, f"{split}-images", 3), _read_idx(folder, f"{split}-labels", 1)
    if len(pixels) != len(labels):
        fail(f"{folder} has {len(pixels)} {split} images but {len(labels)} labels. Use the files of one data set.")
    return Images(pixels / np.float32(255), labels.astype(np.int32))


def _read_idx(folder: Path, stem: str, ndim: int) -> np.ndarray:
    # Some tools unpack to "images.idx3-ubyte", and some browsers unpack a download but keep its ".gz".
    names = [f"{stem}{mark}idx{ndim}-ubyte{suffix}" for mark in "-." for suffix in (".gz", "")]
    file = next((folder / name for name in names if (folder / name).is_file()), None)
    if file is None:
        fail(f"{folder} has no {names[1]}, with or without .gz. Give --data the folder that holds the IDX files.")
    try:
        data = file.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError, zlib.error) as error:
        fail(f"{file} cannot be read ({error}). Fetch it again.")
    start = 4 + 4 * ndim
    shape = [int.from_bytes(data[i : i + 4]) for i in range(4, start, 4)]
    if data[:4] != bytes([0, 0, 8, ndim]) or not 0 < math.prod(shape) == len(data) - start:
        fail(f"{file} is not a whole IDX file of unsigned bytes in {ndim} dimensions. Fetch it again.")
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)
