"""Embeddings, and reductions over runs of rows."""

import torch
import torch.nn.functional as F

from ...ops.movement import sum_by_index, take
from ...ops.ordering import search
from ...ops.scatter import counts, first_extremes
from ...ops.value import Value
from .rules import lowers, require


@lowers(F.embedding)
def embedding(
    index: Value,
    weight: Value,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Value:
    plain = max_norm is None and not scale_grad_by_freq and not sparse
    require(plain, "max_norm, sparse or scale_grad_by_freq")
    rows = take(weight, 0, index)
    if padding_idx is None:
        return rows
    padding = index.apply("eq", padding_idx % weight.shape[0]).unsqueeze(-1)
    return padding.where(rows.detach(), rows)


def reduce_bags(rows: Value, bags: Value, count: int, reduce: str) -> Value:
    """Row j of a matrix goes into bag bags[j]. An empty bag gives zeros."""
    entries, index = rows.unsqueeze(0), bags.unsqueeze(0)
    if reduce in ("max", "min"):
        return first_extremes(entries, index, count, reduce == "max").select(0, 0)
    sums = sum_by_index(entries, index, count)
    return {"sum": sums, "mean": sums / counts(index, count).apply("maximum", 1.0)}[reduce].select(0, 0)


def _bags(index: Value, offsets: Value | None, ends_with_length: bool) -> tuple[Value, int]:
    """The bag of each index, and how many there are."""
    builder, places = index.builder, torch.arange(index.size)
    if offsets is None:
        return builder.constant(places // index.shape[1]), index.shape[0]
    known, count = offsets.known(), offsets.size - ends_with_length
    if known is None:
        require(not ends_with_length, "include_last_offset with offsets that vary")
        return search(offsets.to(torch.int64), builder.constant(places), right=True) - 1, count
    require((known.diff() >= 0).all(), "offsets that decrease")
    require(not ends_with_length or known[-1] == index.size, "a last offset that is not the length")
    return builder.constant(torch.searchsorted(known.long().contiguous(), places, right=True) - 1), count


@lowers(F.embedding_bag)
def embedding_bag(
    index: Value,
    weight: Value,
    offsets: Value | None = None,
    mode: str = "mean",
    per_sample_weights: Value | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    **options: bool,
) -> Value:
    (bags, count), listed = _bags(index, offsets, include_last_offset), index.flatten()
    rows = embedding(listed, weight, **options)
    if per_sample_weights:
        rows = rows * per_sample_weights.reshape(index.size, 1)
    if padding_idx is None:
        return reduce_bags(rows, bags, count, mode)
    bags = listed.apply("eq", padding_idx % weight.shape[0]).where(count, bags)  # a further bag, to drop
    return reduce_bags(rows, bags, count + 1, mode).narrow(0, 0, count)
