"""Models and training settings as their authors published them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stagebench import graph_track, mnist1d_track
from stagebench.tracks.supervised import cross_entropy


@dataclass(frozen=True)
class Published:
    """The batches come in the data's order. `decays` gives the groups of parameters, each with its decay."""

    title: str
    figure: str
    spelling: str  # of a score
    make_model: Callable[[], nn.Module]
    data: Callable[[int], tuple[Tensor, ...]]
    loss: Callable[..., Tensor]
    score: Callable[[nn.Module], float]
    seeds: int
    epochs: int
    batch_size: int
    settings: dict
    optimizer: type[torch.optim.Optimizer] = torch.optim.Adam
    decays: Callable[[nn.Module], list] = lambda model: [(list(model.parameters()), 0.0)]
    schedule: Callable[[int], float] | None = None
    clip: float | None = None


class Gcn(nn.Module):
    """Kipf and Welling (2017). Like theirs, it holds the features and the adjacency in sparse form."""

    def __init__(self, features: Tensor, adjacency: Tensor, classes: int) -> None:
        super().__init__()
        self.words, self.starts = features.col_indices(), features.crow_indices()[:-1]
        self.shares, self.adjacency = features.values(), adjacency
        self.first = nn.Parameter(nn.init.xavier_uniform_(torch.empty(features.shape[1], 16)))
        self.second = nn.Parameter(nn.init.xavier_uniform_(torch.empty(16, classes)))

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        shares = F.dropout(self.shares, 0.5, self.training)
        h = F.embedding_bag(self.words, self.first, self.starts, mode="sum", per_sample_weights=shares)
        h = F.dropout(torch.sparse.mm(self.adjacency, h).relu(), 0.5, self.training)
        return torch.sparse.mm(self.adjacency, h @ self.second)


def cora(folder: Path) -> Published:
    track = graph_track(folder / "cora.npz", metric="accuracy")
    data = track.data
    linked = torch.eye(len(data.info["x"])).index_put(tuple(data.info["edge_index"]), torch.tensor(1.0))
    scale = linked.sum(1).rsqrt()
    features, adjacency = F.normalize(data.info["x"], p=1), scale[:, None] * linked * scale
    return Published(
        "Cora, GCN: accuracy",
        "81.5%",
        ".1%",
        partial(Gcn, features.to_sparse_csr(), adjacency.to_sparse(), data.outputs),
        lambda seed: data.train,
        track.loss,
        lambda model: track.metric(model, *data.test),
        seeds=20,
        epochs=200,
        batch_size=1,
        settings={"lr": 0.01},
        decays=lambda model: [([model.first], 5e-4), ([model.second], 0.0)],
    )


class GptLayer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        linear, norm = partial(nn.Linear, bias=False), partial(nn.LayerNorm, width, bias=False)
        self.heads = heads
        self.project = nn.Sequential(norm(), linear(width, 3 * width))
        self.widen = nn.Sequential(norm(), linear(width, 4 * width), nn.GELU())
        self.attention_out, self.feed_out = linear(width, width), linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (
            part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in self.project(x).chunk(3, 2)
        )
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return x + self.feed_out(self.widen(x))


class Gpt(nn.Module):
    """The shape of nanoGPT's model: pre-norm, no biases, and an output layer tied to the embedding."""

    def __init__(self, letters: int, context: int, width: int = 128, layers: int = 4, heads: int = 4) -> None:
        super().__init__()
        self.embed, self.positions = nn.Embedding(letters, width), nn.Parameter(torch.empty(context, width))
        self.layers = nn.Sequential(*(GptLayer(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width, bias=False)
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                nn.init.normal_(weight, std=0.02 / math.sqrt(2 * layers) if "_out" in name else 0.02)

    def forward(self, text: Tensor) -> Tensor:
        return F.linear(self.norm(self.layers(self.embed(text) + self.positions)), self.embed.weight)


def nanogpt(
    folder: Path, context: int = 64, batch: int = 12, steps: int = 2000, warm: int = 100
) -> Published:
    """It trains on the first 90% of the text, and so does not use `text_track`, which takes 80%."""
    letters, ids = np.unique(np.fromfile(folder / "shakespeare.txt", np.uint8), return_inverse=True)
    text, held_out = torch.from_numpy(ids).tensor_split([int(0.9 * len(ids))])
    every, scored = text.unfold(0, context + 1, 1), held_out.unfold(0, context + 1, context)

    def windows(seed: int) -> tuple[Tensor, Tensor]:
        drawn = every[np.random.RandomState(seed).randint(len(every), size=steps * batch)]
        return drawn[:, :-1].contiguous(), drawn[:, 1:].contiguous()

    def warm_up_and_cosine(step: int) -> float:
        if step < warm:
            return (step + 1) / (warm + 1)
        return 0.55 + 0.45 * math.cos(math.pi * (step - warm) / (steps - warm))

    return Published(
        "Tiny Shakespeare, nanoGPT: loss",
        "1.88",
        ".3f",
        partial(Gpt, len(letters), context),
        windows,
        cross_entropy,
        lambda model: cross_entropy(model, scored[:, :-1], scored[:, 1:]),
        seeds=1,
        epochs=1,
        batch_size=batch,
        settings={"lr": 1e-3, "betas": (0.9, 0.99)},
        optimizer=torch.optim.AdamW,
        decays=lambda model: [
            ([weight for weight in model.parameters() if weight.ndim == rank], decay)
            for rank, decay in ((2, 0.1), (1, 0.0))
        ],
        schedule=warm_up_and_cosine,
        clip=1.0,
    )


class ResidualMlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second, self.head = nn.Linear(40, 100), nn.Linear(100, 100), nn.Linear(100, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x).relu()
        return self.head(x + self.second(x).relu())


class TwoWayGru(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gru, self.head = nn.GRU(1, 6, batch_first=True, bidirectional=True), nn.Linear(40 * 12, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.gru(x[..., None])[0].flatten(1))


def strided_cnn() -> nn.Module:
    layers: list[nn.Module] = [nn.Unflatten(1, (1, 40))]
    for inputs, taps in ((1, 5), (25, 3), (25, 3)):
        layers += [nn.Conv1d(inputs, 25, taps, stride=2, padding=1), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(125, 10))


signals = cache(partial(mnist1d_track, "accuracy"))


def mnist1d(name: str, figure: str, make_model: Callable[[], nn.Module], folder: Path) -> Published:
    """Greydanus and Kobak's benchmark notebook: 6,000 steps."""
    track = signals()
    return Published(
        f"MNIST-1D, {name}: accuracy",
        figure,
        ".1%",
        make_model,
        lambda seed: track.data.train,
        track.loss,
        lambda model: track.metric(model, *track.data.test),
        seeds=5,
        epochs=150,
        batch_size=100,
        settings={"lr": 0.01},
    )


RECIPES: dict[str, Callable[[Path], Published]] = {
    "cora": cora,
    "logistic": partial(mnist1d, "logistic", "32%", partial(nn.Linear, 40, 10)),
    "mlp": partial(mnist1d, "MLP", "68%", ResidualMlp),
    "gru": partial(mnist1d, "GRU", "91%", TwoWayGru),
    "cnn": partial(mnist1d, "CNN", "94%", strided_cnn),
    "nanogpt": nanogpt,
}
