"""Character-level language modelling on a text file."""

import functools
import unicodedata
from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from stagebench.tables.decoding import read_text
from stagebench.training.recipe import check_count
from stagebench_kernels.errors import InputError

from .memory_check import require_memory
from .supervised import cross_entropy, logits_of, supervised_track
from .track import Splits, Track

_HELD_OUT = 10  # validation and test each take a tenth
_MOST_PROBES = 16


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
    parts = np.split(ids, [len(ids) - 2 * held_out, len(ids) - held_out])
    train, validation, test = (_windows(torch.from_numpy(part), context) for part in parts)
    data = Splits(
        train, validation, test, classes=len(alphabet), info={"alphabet": "".join(map(chr, alphabet))}
    )
    track = replace(
        supervised_track(Path(path).stem, data, "classification", "loss"), metric=causal_cross_entropy
    )
    if windows is None:
        return track
    _check_windows(windows, context)
    return replace(track, data=functools.partial(_with_random_windows, data, parts[0], windows=windows))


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
    """A model that attends ahead reads its targets from its input, and would win every study."""
    loss = cross_entropy(model, x, y)
    length = x.shape[1]
    positions = torch.arange(length, device=x.device)
    cuts = positions[1 :: max(1, length // _MOST_PROBES) | 1]
    # Probe k has other characters from position cuts[k] on. The unchanged pair measures the model's noise.
    ahead = positions >= cuts[:, None]
    others = (x[0] == 0).to(x.dtype)  # every alphabet has the ids 0 and 1
    scores = logits_of(model(torch.cat([x[:1], x[:1], torch.where(ahead, others, x[0])]))).detach()
    change = (scores[1:] - scores[0]).abs().amax(-1)
    tolerance = 10 * change[0].max() + 1e-4 * scores[0].abs().max()
    if (leaks := ((change[1:] > tolerance) & ~ahead).nonzero()).numel():
        raise InputError(
            f"the model looks ahead: its prediction at position {int(leaks[0, 1])} changes with later "
            f"characters; give its attention a causal mask, or a causal pattern"
        )
    return loss


def _windows(ids: Tensor, context: int) -> tuple[Tensor, Tensor]:
    windows = ids.unfold(0, context + 1, context)
    return windows[:, :-1].contiguous(), windows[:, 1:].contiguous()
