"""An invented language, with structure at several ranges and as much text as a study wants.

Letters make syllables, and syllables words. A word's class follows from the two classes before it, its choice
within the class from the passage's topic, and words tend to come back. NumPy has frozen `RandomState`'s
streams, so the text is the same in every version.
"""

import string
from collections.abc import Iterator

import numpy as np

from stagebench.training.recipe import check_count

from .memory_check import require_memory
from .text import character_track, windows_of
from .track import Track

_ALPHABET = " ." + string.ascii_lowercase
_CONSONANTS, _VOWELS = "tnsrhldcmfpgwybvkxjqz", "eaoiu"  # the commonest first
_SYLLABLES, _CLASSES, _WORDS, _TOPICS = 200, 16, 128, 8  # the words are those of one class
_PARTICLES = 4  # a class's commonest words, which lack its ending
_CLOSING_CLASSES = 2  # whose words end a sentence
_REPEATS = 0.3  # the chance that a class takes its last word again
_PASSAGE, _PASSAGES_AT_ONCE = 64, 256  # in words
_HELD_OUT, _FEWEST_HELD_OUT = 1 << 15, 40  # characters, and windows


def language_track(context: int = 64, windows: int = 8192) -> Track:
    """Predict each next character of an invented language, as on a `text_track`. Nothing is downloaded.

    `windows` is the number of training rows. A larger number adds rows, and changes none.
    """
    check_count("context", context)
    check_count("windows", windows)
    held_out = max(_HELD_OUT // context, _FEWEST_HELD_OUT)
    characters = (windows + 2 * held_out) * context + 1
    require_memory(f"{windows:,} windows of {context:,}", 18 * characters, "take fewer")
    text, passages = bytearray(), _passages(np.random.RandomState(0))
    while len(text) < characters:
        text += next(passages).encode()
    numbered = text[:characters].translate(bytes.maketrans(_ALPHABET.encode(), bytes(range(len(_ALPHABET)))))
    x, y = windows_of(np.frombuffer(numbered, np.uint8), context)
    parts = slice(2 * held_out, None), slice(held_out), slice(held_out, 2 * held_out)
    return character_track("invented_language", _ALPHABET, *((x[p].long(), y[p].long()) for p in parts))


def _passages(rng: np.random.RandomState) -> Iterator[str]:
    lexicon, rows = _lexicon(rng), np.arange(_PASSAGES_AT_ONCE)
    sparse = np.full(_CLASSES, 0.1)
    grammar = (rng.dirichlet(sparse, (_CLASSES, _CLASSES)) + rng.dirichlet(sparse, _CLASSES)).cumsum(-1)
    usage = (_zipf(_WORDS, 1.2) * np.exp(rng.randn(_TOPICS, _CLASSES, _WORDS))).cumsum(-1)

    def draw(cumulative: np.ndarray) -> np.ndarray:
        return (cumulative < cumulative[:, -1:] * rng.rand(len(rows), 1)).sum(1)

    while True:
        topics, last_words = rng.randint(_TOPICS, size=len(rows)), np.full((len(rows), _CLASSES), -1)
        earlier = classes = np.zeros(len(rows), int)
        columns = []
        for _ in range(_PASSAGE):
            earlier, classes = classes, draw(grammar[earlier, classes])
            last = last_words[rows, classes]
            words = np.where(
                (last >= 0) & (rng.rand(len(rows)) < _REPEATS), last, draw(usage[topics, classes])
            )
            last_words[rows, classes] = words
            columns.append(lexicon[classes, words])
        yield "".join(np.stack(columns, 1).ravel())


def _lexicon(rng: np.random.RandomState) -> np.ndarray:
    """[classes, words], each with what follows it. The rarer a word is, the longer."""

    def common(items: list[str], *shape: int) -> np.ndarray:
        return np.array(items, object)[rng.choice(len(items), shape, p=_zipf(len(items), 1))]

    onsets, codas = common(list(_CONSONANTS), 2, _SYLLABLES)
    syllables = onsets + common(list(_VOWELS), _SYLLABLES) + codas * (rng.rand(_SYLLABLES) < 0.4)
    ranks, classes = np.arange(_WORDS), np.arange(_CLASSES)[:, None]
    lengths = 1 + rng.binomial(2, np.minimum(ranks / 24, 0.7), (_CLASSES, _WORDS))
    stems = (common(list(syllables), _CLASSES, _WORDS, 3) * (np.arange(3) < lengths[..., None])).sum(-1)
    endings = np.array([syllable[:2] for syllable in syllables[-_CLASSES:]], object)[:, None]
    return (
        stems
        + endings * (ranks >= _PARTICLES)
        + np.where(classes < _CLOSING_CLASSES, ". ", " ").astype(object)
    )


def _zipf(count: int, exponent: float) -> np.ndarray:
    weights = np.arange(1.0, count + 1) ** -exponent
    return weights / weights.sum()
