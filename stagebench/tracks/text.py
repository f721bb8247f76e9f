"""Character-level language modelling on a text file."""

import functools
import unicodedata
from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from stagebench.command import print_note
from stagebench.tables.decoding import read_text
from stagebench.training.recipe import check_count
from stagebench_kernels.errors import InputError

from .causality import check_causal
from .copies import copied_characters
from .cut import SPLITS, TEST, VALIDATION, stretches
from .memory_check import require_memory
from .supervised import cross_entropy, supervised_track
from .track import Splits, Track

Windows = tuple[Tensor, Tensor]  # characters, and those that follow them

_HELD_OUT = 10  # validation and test each take a tenth


def text_track(
    path: str | PathLike[str], context: int = 64, characters: int | None = None, *, windows: int | None = None
) -> Track:
    """Predict each next character. x and y are [n, context]; a model gives [n, context, data.outputs].

    The first 80% of the text is for training, the next 10% for validation and the end for the test, each cut
    into windows that do not overlap. `characters` keeps only that many from the start of the file.
    With `windows`, each seed trains on that many windows at random places of the training text instead, and
    the track's data is a function of the seed.
    The metric is cross-entropy in nats per character. It refuses a model that looks ahead.
    """
    if not isinstance(path, str | PathLike):
        raise InputError(f"text_track needs the path of one file, not a {type(path).__name__}")
    check_count("context", context)
    check_count("characters", 1 if characters is None else characters)
    text = unicodedata.normalize("NFC", read_text(path))[:characters]
    held_out = len(text) // _HELD_OUT
    if held_out <= context:
        raise InputError(
            f"{path} gives {len(text):,} characters, but a context of {context} needs at least "
            f"{_HELD_OUT * (context + 1):,}"
        )
    require_memory(f"the {len(text):,} characters of {path}", 16 * len(text), "pass fewer `characters`")
    alphabet, ids = _numbered(text)
    if len(alphabet) < 2:
        raise InputError(f"{path} repeats one character, so there is nothing to learn")
    training = ids[: -2 * held_out]
    validation, test = (
        _held_out_windows(path, ids, split, len(ids) - tenths * held_out, context)
        for split, tenths in ((VALIDATION, 2), (TEST, 1))
    )
    track = character_track(
        Path(path).stem, "".join(map(chr, alphabet)), windows_of(training, context), validation, test
    )
    if windows is None:
        return track
    _check_windows(windows, context)
    assert isinstance(track.data, Splits)
    return replace(track, data=functools.partial(_with_random_windows, track.data, training, windows=windows))


def character_track(name: str, alphabet: str, train: Windows, validation: Windows, test: Windows) -> Track:
    groups = stretches(np.arange(len(test[0])))
    data = Splits(
        train, validation, test, classes=len(alphabet), info={"alphabet": alphabet}, test_groups=groups
    )
    track = supervised_track(name, data, "classification", "loss")
    return replace(track, metric=causal_cross_entropy, metric_guards=True)


def _numbered(text: str) -> tuple[np.ndarray, np.ndarray]:
    """The code points that occur, and each character's number among them, without sorting the text."""
    codes = np.frombuffer(text.encode("utf-32-le"), dtype="<u4")
    occurs = np.bincount(codes) > 0
    return np.flatnonzero(occurs), (occurs.cumsum() - 1)[codes]


def _check_windows(windows: int, context: int) -> None:
    check_count("windows", windows)
    require_memory(
        f"{windows:,} windows of {context:,}", 16 * windows * context, "take fewer, for more epochs"
    )


def _with_random_windows(data: Splits, text: np.ndarray, seed: int, *, windows: int) -> Splits:
    context = data.train[0].shape[1]
    _check_windows(windows, context)  # `--set` may have changed them
    starts = torch.from_numpy(np.random.RandomState(seed).randint(len(text) - context, size=windows))
    every = torch.from_numpy(text).unfold(0, context, 1)
    return replace(data, train=(every[starts], every[starts + 1]))


def causal_cross_entropy(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    loss = cross_entropy(model, x, y)
    check_causal(model, x)
    return loss


def _held_out_windows(
    path: str | PathLike[str], ids: np.ndarray, split: int, start: int, context: int
) -> Windows:
    """Without those that a model could know by heart."""
    stop = start + len(ids) // _HELD_OUT
    x, y = windows_of(ids[start:stop], context)
    copied = windows_of(copied_characters(ids, start, stop), context)[1].any(1)
    if not copied.any():
        return x, y
    if copied.all():
        raise InputError(
            f"{path}: the {SPLITS[split]} text, from character {start:,} on, is a copy of earlier text; "
            f"remove the copy, or cut it off with `characters`"
        )
    print_note(
        f"{path}: {int(copied.sum()):,} of the {len(x):,} {SPLITS[split]} windows are left out, as copies "
        f"of earlier text"
    )
    return x[~copied], y[~copied]


def windows_of(ids: np.ndarray, context: int) -> Windows:
    windows = torch.from_numpy(ids).unfold(0, context + 1, context)
    return windows[:, :-1].contiguous(), windows[:, 1:].contiguous()
