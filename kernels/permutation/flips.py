"""The sign flips that each method tries."""

from collections.abc import Iterator

import numpy as np

EXACT_LIMIT = 40  # pairs; each half then has 2^20 sums, 8 MB
RESAMPLES = 20_000
_BLOCK_SIGNS = 1 << 22


def sampled_flips(n: int, resamples: int, seed: int) -> Iterator[np.ndarray]:
    """Blocks [draws, bytes] of random bits. Bit j of a row, little-endian, flips difference j."""
    words = -(-n // 64)
    block = max(256, _BLOCK_SIGNS // (64 * words))
    generator = np.random.PCG64(seed)
    for start in range(0, resamples, block):
        raw = generator.random_raw((min(block, resamples - start), words))
        yield np.asarray(raw, dtype="<u8").view(np.uint8)


def stage2_signs(n: int) -> Iterator[np.ndarray]:
    """Blocks [draws, n] of the signs that the stage-2 format prescribes."""
    generator = np.random.default_rng(0)
    block = max(1, _BLOCK_SIGNS // n)
    for start in range(0, RESAMPLES, block):
        yield generator.choice([-1.0, 1.0], size=(min(block, RESAMPLES - start), n))
