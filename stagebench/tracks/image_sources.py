"""Labelled images that are yet to be read, and those that come as arrays: CIFAR's files and NPZ."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from stagebench_kernels.errors import InputError

from .cut import SPLITS, TEST, TRAIN
from .memory_check import require_memory
from .npz import npz_names, read_npz
from .pixels import in_unit_range
from .splitting import as_array, split_named

_CIFAR_IMAGE = (3, 32, 32)
_CIFAR_FILE = re.compile(r"(data_batch_\d+|test_batch|train|test)\.bin")
_IMAGE_WORDS, _LABEL_WORDS = {"x", "image", "images", "data"}, {"y", "label", "labels", "target", "targets"}


@dataclass(frozen=True)
class Images:
    """`labels` and `splits` have one entry for each image, and the two functions take its number."""

    labels: np.ndarray
    splits: np.ndarray
    read: Callable[[int], np.ndarray]
    describe: Callable[[int], str]
    files: Sequence[Path] = ()  # where each image is one


@dataclass(frozen=True)
class _Block:
    name: str
    split: int
    images: np.ndarray  # [n, channels, height, width]
    labels: np.ndarray


def is_cifar_file(name: str) -> bool:
    return bool(_CIFAR_FILE.fullmatch(name.lower()))


def from_cifar(files: Sequence[Path]) -> Images:
    """A record is its label, or in CIFAR-100 a coarse and a fine one, and then the three planes."""
    require_memory(str(files[0].parent), sum(file.stat().st_size for file in files), "give fewer files")
    blocks = []
    for file in files:
        label_bytes, classes = (2, 100) if file.stem.lower() in ("train", "test") else (1, 10)
        raw, record = np.fromfile(file, np.uint8), label_bytes + 3 * 32 * 32
        if not len(raw) or len(raw) % record:
            raise InputError(
                f"{file} is cut short, or is not of CIFAR-{classes}: its {len(raw):,} bytes are no whole "
                f"number of records of {record:,}"
            )
        records = raw.reshape(-1, record)
        labels = records[:, label_bytes - 1]
        if labels.max() >= classes:
            raise InputError(f"{file} is damaged: image {labels.argmax()} has the label {labels.max()}")
        split = TEST if len(files) > 1 and file.stem.lower().startswith("test") else TRAIN
        blocks.append(_Block(str(file), split, records[:, label_bytes:].reshape(-1, *_CIFAR_IMAGE), labels))
    return _joined(blocks)


def from_npz(path: Path) -> Images:
    """Its arrays have names such as x and y, x_train and y_train, or val_images and val_labels."""
    names, pairs = npz_names(path), {}
    for split, title in enumerate(SPLITS):
        own = [name for name in names if (split_named(name) or TRAIN) == split]
        found = [[name for name in own if _is_a(name, words)] for words in (_IMAGE_WORDS, _LABEL_WORDS)]
        if list(map(len, found)) == [1, 1]:
            pairs[split] = found[0] + found[1]
        elif own or split == TRAIN:
            raise InputError(
                f"{path} needs one array of images and one of labels for its {title} split, with names "
                f"such as x and y, or x_train and y_train; it has {', '.join(names)}"
            )
    arrays, blocks = read_npz(path, (name for pair in pairs.values() for name in pair)), []
    for split, pair in pairs.items():
        images, labels = (as_array(f"{path}: {name}", arrays[name]) for name in pair)
        if labels.shape not in ((len(images),), (len(images), 1)):
            raise InputError(
                f"{path}: {pair[1]} must have one label for each of the {len(images):,} images, not the "
                f"shape {list(labels.shape)}"
            )
        name = f"{path}: {pair[0]}"
        blocks.append(_Block(name, split, _channels_first(name, images), labels.reshape(-1)))
    return _joined(blocks)


def _is_a(name: str, words: set[str]) -> bool:
    own = [word for word in re.findall("[a-z]+", name.lower()) if split_named(word) is None]
    return len(own) == 1 and own[0] in words


def _channels_first(name: str, images: np.ndarray) -> np.ndarray:
    if images.dtype.kind == "U":
        raise InputError(f"{name} holds text, not pixels")
    if images.ndim == 3:
        return images[:, None]
    if images.ndim == 4:
        first, middle, last = images.shape[1:]
        signs = [
            (first in (1, 3), last in (1, 3)),
            (first <= 4, last <= 4),
            (middle == last, middle == first),
        ]
        for is_first, is_last in signs:
            if is_first != is_last:
                return images if is_first else images.transpose(0, 3, 1, 2)
    raise InputError(
        f"{name} has the shape {list(images.shape)}, which does not show its height, width and channels: "
        f"pass it to track_from_arrays as [n, channels, height, width]"
    )


def _joined(blocks: Sequence[_Block]) -> Images:
    places = [(block, row) for block in blocks for row in range(len(block.labels))]
    return Images(
        np.concatenate([block.labels for block in blocks]),
        np.concatenate([np.full(len(block.labels), block.split) for block in blocks]),
        lambda i: in_unit_range(places[i][0].images[places[i][1]]),
        lambda i: f"{places[i][0].name}[{places[i][1]}]",
    )
