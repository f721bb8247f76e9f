"""Reading and writing by index, and bags."""

from functools import partial

import torch
import torch.nn.functional as F

A, CUBE = (6, 19), (6, 5, 7)
SOURCES, TARGETS = torch.tensor([[0, 1, 1, 5, 3, 3, 2, 0, 5], [1, 0, 2, 2, 2, 5, 0, 0, 1]])
PLACES = torch.arange(6 * 8).reshape(6, 8) ** 2 % 17
MASK = torch.arange(30).reshape(6, 5) % 4 == 1
OFFSETS = torch.tensor([0, 2, 2, 7])
REDUCTIONS = [(name, own) for name in ("sum", "mean", "prod", "amax", "amin") for own in (True, False)]


def scatter_reduce(name, include_self, x, y):
    """The ReLU brings ties and zeros."""
    by_element = x.relu().scatter_reduce(1, PLACES, y[:, :8].relu(), name, include_self=include_self)
    by_row = y.scatter_reduce(0, TARGETS[:, None].expand(9, 19), x[SOURCES], name, include_self=include_self)
    whole = (x * 3).long().scatter_reduce(1, PLACES, (y * 3).long(), name, include_self=include_self)
    return by_element, by_row, whole * y


def experts(x, up, down):
    """The second group is empty. A second derivative follows."""
    ends = torch.tensor([5, 5, 6, 12], dtype=torch.int32)
    y = F.grouped_mm(F.grouped_mm(x / 4, up, offs=ends).tanh(), down.mT, offs=ends)
    return y, *torch.autograd.grad(y.sin().sum(), (up, down), create_graph=True)


def assigned(x, y):
    x = x * 1
    x[torch.tensor([4, -1]), :, torch.tensor([[0], [2], [3]])] = y[:3, :2, :5]
    x[:, 1:4, [0, 6]] += y[:, :3, :2]
    x[MASK] = y[0, 0]
    x[:, :, y[0, 0] > 0] = 0.5
    x[MASK, ::2] = y.flatten(0, 1)[:8, :4]
    x[torch.arange(6), y[:, :, 0].argmax(1)] = 2
    return x


def cropped(x):
    rows = x[:, :3, 0].argmax(1)[:, None, None] + torch.arange(3)[:, None]
    columns = x[:, 0, :4].argmax(1)[:, None, None] + torch.arange(4)
    return x[torch.arange(6)[:, None, None], rows, columns]


def bags(mode, x):
    varying = torch.cat([OFFSETS[:1], x[:3, :9].argmax(1).sort().values])
    return (
        F.embedding_bag(SOURCES, x.relu(), OFFSETS, mode=mode),
        F.embedding_bag(SOURCES, x, varying, mode=mode, padding_idx=3),
        F.embedding_bag(x.reshape(6, 19)[:, :18].reshape(6, 3, 6).argmax(2), x, mode=mode),
    )


TABLE = {
    **{
        f"scatter_reduce {name} {own}": (partial(scatter_reduce, name, own), [A, A])
        for name, own in REDUCTIONS
    },
    "scatter of a tensor": (
        lambda x, y: (x.scatter(1, PLACES[:4], y[:4]), x.scatter_add(1, PLACES, y)),
        [A, (6, 8)],
    ),
    "index_add, copy, fill and reduce": (
        lambda x, y: (
            x.index_add(1, TARGETS, y, alpha=2),
            x.index_copy(1, TARGETS, y),
            x.index_fill(1, TARGETS, y[0, 0]).index_fill(0, -SOURCES[:2], 3),
            x.index_reduce(1, TARGETS, y, "amax", include_self=False),
        ),
        [A, (6, 9)],
    ),
    "index_put and put": (
        lambda x, y: (
            x.index_put((SOURCES, TARGETS), y, accumulate=True),
            x.index_put((TARGETS,), y[:, None]),
            x.put(-TARGETS, y, accumulate=True),
        ),
        [A, (9,)],
    ),
    "assignment by tensors": (assigned, [CUBE, CUBE]),
    "take": (lambda x: (x.take(PLACES - 5), x.take_along_dim(x[:1].argsort(1), 1)), [A]),
    "indices apart": (
        lambda x: (x[[0, -1], None, :, [[1], [2]]], x[..., x[0, 0].argmax()], x[True, 1]),
        [CUBE],
    ),
    "crops": (cropped, [CUBE]),
    "constant masks": (
        lambda x: (
            x[MASK],
            x[MASK, 2:],
            x.masked_select(MASK[..., None]),
            x.masked_scatter(MASK[..., None], x * 2),
        ),
        [CUBE],
    ),
    "masked_scatter by a mask that varies": (lambda x, y: x.masked_scatter(x > 0, y), [A, A]),
    "writes to views": (
        lambda x, y: (
            x.slice_scatter(y[:, :4], 1, 2, 14, 3),
            x.select_scatter(y[:, 0], 1, -2),
            x.diagonal_scatter(y[:, 1], 2),
        ),
        [A, A],
    ),
    "messages": (
        lambda x, w: (
            torch.zeros(6, 19).index_add(0, TARGETS, w[:, None] * x[SOURCES]),
            x.index_add(0, TARGETS, x[SOURCES]),
        ),
        [A, (9,)],
    ),
    **{f"embedding_bag {mode}": (partial(bags, mode), [A]) for mode in ("sum", "mean", "max")},
    "embedding_bag, weighted": (
        lambda x, w: F.embedding_bag(SOURCES, x, OFFSETS, mode="sum", per_sample_weights=w),
        [A, (9,)],
    ),
    "grouped products": (experts, [(12, 20), (4, 20, 8), (4, 36, 8)]),
}
