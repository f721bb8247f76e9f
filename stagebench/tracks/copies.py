"""Finds the rows, and the passages of a text, that are copies of one another."""

import numpy as np

_VALUES_AT_ONCE = 1 << 17
_BEYOND_CHANCE = 20  # times as frequent as its values alone would make a row
_TOO_WIDE_FOR_CHANCE = 4096  # values in a row
_COMMON_SHARE = 0.05  # of the rows
_USUAL_SHARE = 0.75  # of a column
_LONGEST_PHRASE = 32  # tokens
_PASSAGE = 128  # characters; a power of two
_BOILERPLATE = 10  # occurrences of a passage
_FILTER_BITS = 24


def find_copies(x: np.ndarray, y: np.ndarray) -> np.ndarray | None:
    """For each row, the first row of which it is a copy, or itself. None where there are no copies.

    Equal inputs are no copies where chance explains them, as among a few categories: new data will repeat
    them too, and keeping them apart would test on inputs of another kind.
    """
    if _are_phrases(x, y):
        return None
    hashes = row_hashes(x)
    if np.diff(np.sort(hashes)).all():
        return None
    _, firsts, sets, sizes = np.unique(hashes, return_index=True, return_inverse=True, return_counts=True)
    targets = row_hashes(y)
    agree = np.bincount(sets, targets != targets[firsts][sets]) == 0
    # One input with many targets is a setting that was tried often, such as a dose.
    copied = (sizes > 1) & (agree | (sizes <= max(2, _COMMON_SHARE * len(x))))
    if copied.any() and x[0].size <= _TOO_WIDE_FOR_CHANCE:
        rows = firsts[copied]
        expected = np.full(len(rows), float(len(x)))
        if y.dtype.kind == "f":  # a measurement that repeats too is further evidence
            expected *= np.where(agree[copied], _shares(targets, rows), 1)
        for column in x.reshape(len(x), -1).T:
            expected *= _shares(column, rows)
            if (beyond_chance := sizes[copied] >= _BEYOND_CHANCE * expected).all():
                break
        copied[copied] = beyond_chance
    return np.where(copied[sets], firsts[sets], np.arange(len(x))) if copied.any() else None


def row_hashes(values: np.ndarray) -> np.ndarray:
    """64 bits for each row: its words times random numbers, summed."""
    words = f"u{min(values.itemsize, 4)}"
    factors = _factors(values[0].size * max(1, values.itemsize // 4))
    blocks = np.array_split(values, max(1, min(len(values), values.size // _VALUES_AT_ONCE)))
    # Adding zero turns -0.0 into 0.0.
    flat = (np.add(block, values.dtype.type(0), order="C").reshape(len(block), -1) for block in blocks)
    return np.concatenate([block.view(words) @ factors for block in flat])


def copied_characters(ids: np.ndarray, start: int, stop: int) -> np.ndarray:
    """Marks the characters from `start` to `stop` that lie in a passage which the text before them has too.

    A passage that recurs often, such as a licence's header, is no copy: new text will have it as well.
    """
    marks = np.zeros(stop - start, bool)
    if len(marks) < _PASSAGE:
        return marks
    places = np.r_[0 : len(marks) - _PASSAGE : _PASSAGE, len(marks) - _PASSAGE]
    passages = np.lib.stride_tricks.sliding_window_view(ids[start:stop], _PASSAGE)[places]
    sought, which = np.unique(_passage_hashes(passages.ravel())[::_PASSAGE], return_inverse=True)
    is_possible = np.zeros(1 << _FILTER_BITS, bool)  # most passages need no search
    is_possible[sought >> 64 - _FILTER_BITS] = True
    counts, is_earlier = np.zeros(len(sought), int), np.zeros(len(sought), bool)
    for first in range(0, len(ids) - _PASSAGE + 1, _VALUES_AT_ONCE):
        hashes = _passage_hashes(ids[first : first + _VALUES_AT_ONCE + _PASSAGE - 1])
        at = np.flatnonzero(is_possible[hashes >> 64 - _FILTER_BITS])
        nearest = sought.searchsorted(hashes[at]).clip(max=len(sought) - 1)
        found = sought[nearest] == hashes[at]
        np.add.at(counts, nearest[found], 1)
        is_earlier[nearest[found & (first + at + _PASSAGE <= start)]] = True
    for place in places[(is_earlier & (counts < _BOILERPLATE))[which]]:
        marks[place : place + _PASSAGE] = True
    return marks


def _are_phrases(x: np.ndarray, y: np.ndarray) -> bool:
    """Short windows of a text, with each next token as the target. Any language repeats those."""
    if x.dtype.kind != "i" or x.ndim != 2 or x.shape != y.shape or not 1 < x.shape[1] <= _LONGEST_PHRASE:
        return False
    # The labels may be numbered otherwise than the tokens, but in the same order.
    following, targets = (np.unique(part, return_inverse=True)[1] for part in (x[:, 1:], y[:, :-1]))
    return np.array_equal(following, targets)


def _passage_hashes(ids: np.ndarray) -> np.ndarray:
    """Of the passage that starts at each character, by doubling the length."""
    hashes = ids.astype(np.uint64)
    for level, factor in enumerate(_factors(_PASSAGE.bit_length() - 1)):
        hashes = (hashes[: -(1 << level)] * factor) + hashes[1 << level :]
    return hashes * factor  # the last character must reach the high bits too


def _factors(count: int) -> np.ndarray:
    return np.random.RandomState(0).randint(2**64, size=count, dtype=np.uint64) | np.uint64(1)


def _shares(column: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """How common these rows' values are. A zero, a gap or the usual value is filling, and counts as 1."""
    ordered, own = np.sort(column), column[rows]
    shares = (ordered.searchsorted(own, "right") - ordered.searchsorted(own)) / len(column)
    return np.where((own == 0) | np.isnan(own) | (shares > _USUAL_SHARE), 1, shares)
