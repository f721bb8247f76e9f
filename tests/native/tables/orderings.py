"""Sorting, order statistics, searches and scans. Rounding brings ties."""

import torch

A, CUBE, LONG = (6, 19), (6, 5, 7), (2, 200)
BOUNDS = torch.tensor([-1.0, 0.0, 0.0, 1.0])
LEVELS = torch.tensor([0.0, 0.3, 1.0])


def tied(x):
    return x - x.detach() + x.detach().round()


TABLE = {
    "sort": (lambda x: (*x.sort(1), *tied(x).sort(stable=True, descending=True), x.msort()), [CUBE]),
    "argsort of integers": (lambda x: x * (x * 9).long().argsort(dim=1, stable=True), [A]),
    "topk": (lambda x: (*tied(x).topk(5), *tied(x).topk(2, 0, largest=False, sorted=False)), [A]),
    "topk of many": (lambda x: (*tied(x).topk(3), *tied(x).topk(40)), [LONG]),
    "kthvalue": (lambda x: tuple(x.kthvalue(2, 1, keepdim=True)), [CUBE]),
    "median": (lambda x: (*tied(x).median(0), *tied(x).nanmedian(1), tied(x).median()), [A]),
    "mode": (lambda x: tuple(tied(x).mode(2)), [CUBE]),
    "quantile": (
        lambda x: (
            x.quantile(LEVELS, 1),
            x.quantile(0.6),
            x.nanquantile(0.4, 0, True, interpolation="nearest"),
        ),
        [CUBE],
    ),
    "cummax and cummin": (lambda x: (*tied(x).cummax(1), *tied(x).cummin(-1)), [CUBE]),
    "searchsorted": (
        lambda x: (
            x * torch.bucketize(x.round(), BOUNDS),
            x * torch.searchsorted(x.round().sort().values, x.round(), side="right"),
        ),
        [A],
    ),
    "cumprod": (lambda x: (x.cumprod(1), tied(x).cumprod(2), x * (x * 2).long().cumprod(0)), [CUBE]),
    "logcumsumexp": (lambda x: (x.logcumsumexp(1), (x * 30).logcumsumexp(2)), [CUBE]),
}
