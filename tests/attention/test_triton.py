"""The Triton kernels compile, and divide long rows. test_kernels.py has their other tests."""

import json
import math
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stagebench_kernels.attention import Pattern, triton_layout
from tests.attention.checks import assert_matches_reference, random_operands, window_with_global_tokens

# compile_triton.py describes these. Each case with tiles takes about ten seconds.
CASES = os.environ.get(
    "ATTENTION_CASES", "bfloat16,64,tiles,plain float32,16,tiles,extras float16,1,sparse,extras"
).split()


def test_they_compile_for_sm_80_and_sm_90_without_atomics_or_tf32(tmp_path):
    pytest.importorskip("triton")
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.attention.compile_triton", *CASES]
    builds = list(map(json.loads, subprocess.check_output(command, env=environment, text=True).splitlines()))
    kernels = ("forward", "backward_queries", "backward_keys", "merge")
    assert {(build["kernel"], build["target"]) for build in builds} == {
        (k, t) for k in kernels for t in (80, 90)
    }
    # The loop that repeats a tile with a NaN may spill. Capping the registers was slower on an H100.
    assert all(build["reg"] > 0 and build["stack"] <= 512 and build["local"] == 0 for build in builds), builds
    code = "".join(path.read_text() for path in tmp_path.rglob("*.ptx"))
    assert "mma" in code
    assert not re.search(r"\b(atom|red)\.|\.tf32", code)


def pairs_visited(layout, side):
    """(own position, other position, pair) of every pair that the side's parts walk over."""
    walk, rows = side.walk, layout.rows
    for block, first_tile, end_tile, first_step, end_step, _ in walk.parts:
        for corner, tile, gaps in zip(*(x[first_tile:end_tile] for x in walk[1:4]), strict=True):
            assert gaps == rows**2 - sum(
                (bits % 2**64).bit_count() for bits in layout.tiles[0][tile].tolist()
            )
            for query, (bits, first) in enumerate(
                zip(*(x[tile].tolist() for x in layout.tiles), strict=True)
            ):
                for pair, key in enumerate((key for key in range(rows) if bits >> key & 1), first):
                    own, other = (query, key) if side is layout.by_query else (key, query)
                    yield block * rows + own, corner + other, pair
        for own in range(block * rows, min((block + 1) * rows, len(walk.rest_starts) - 1)):
            for entry in range(*walk.rest_starts[own : own + 2])[first_step:end_step]:
                yield own, walk.rest_others[entry], walk.rest_pairs[entry]


@pytest.fixture
def eager_to_divide(monkeypatch):
    monkeypatch.setattr(triton_layout, "MOST_TILES", 1)
    monkeypatch.setattr(triton_layout, "MOST_STEPS", 1)


@given(seed=st.integers(0, 999), tile_rows=st.sampled_from([0, 16, 64]))
def test_both_sides_of_a_layout_visit_each_pair_once(eager_to_divide, seed, tile_rows):
    random = np.random.default_rng(seed)
    queries, keys = random.integers(1, 140, 2)
    mask = random.random((queries, keys)) < random.random((queries, 1)) ** 40 + random.random(keys) ** 40
    mask[: random.integers(30), random.integers(keys) :] = True
    pattern = Pattern.from_mask(mask)
    layout = triton_layout.build_layout(pattern, tile_rows, 8)
    wanted = [(*pair, number) for number, pair in enumerate(pattern.pairs.T.tolist())]
    assert sorted(pairs_visited(layout, layout.by_query)) == wanted
    assert sorted((query, key, pair) for key, query, pair in pairs_visited(layout, layout.by_key)) == wanted


def test_global_tokens_are_divided_among_programs_and_a_window_is_not():
    layout = triton_layout.build_layout(window_with_global_tokens(2048, 64, 16), 64, 16)
    for side in (layout.by_query, layout.by_key):
        assert side.divided.tolist() == [[0, 0, 2]]
        assert len(side.walk.rest_pairs) == 0


@pytest.mark.parametrize("poison", [0.0, math.nan])
def test_divided_blocks_match_the_reference(triton_device, eager_to_divide, poison):
    mask = torch.zeros(100, 100, dtype=torch.bool)
    mask[:5], mask[:, :5] = True, True  # tiles
    mask[99, 7::11], mask[7::11, 98] = True, True  # a long rest
    mask[3], mask[:, 50] = False, False
    pattern = Pattern.from_mask(mask)
    layout = triton_layout.build_layout(pattern, 16, 16)
    assert len(layout.by_query.divided) == len(layout.by_key.divided) == 2
    operands = random_operands(pattern, (1, 1), device=triton_device)
    operands[1][:, :, 50] = operands[2][:, :, 50] = poison
    assert_matches_reference(
        pattern, [*operands, torch.randn(pattern.pair_count, device=triton_device)], dropout_p=0.2
    )
