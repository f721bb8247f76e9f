"""The workloads of the training benchmarks, in ordinary PyTorch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stagebench import Cyclic, GainGraph
from stagebench.models import Gpt, MlpTiny, RnnSmall, TransformerTiny

BATCHES_PER_EPOCH = 19
CHARACTERS = 65
LEARNING_RATE = 1e-3


def mse(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return F.mse_loss(model(x), y)


def next_character(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(model(x).flatten(0, 1), y.flatten())


@dataclass(frozen=True)
class Workload:
    make_model: Callable[[], nn.Module]
    sample: tuple[int, ...]
    outputs: int
    multiply_adds: int  # of one sample's forward matrix products, counted by hand
    batch_size: int = 64
    loss: Callable[..., Tensor] = mse

    @property
    def flops(self) -> int:
        """Of one step: 3 times the forward pass."""
        return 3 * 2 * self.multiply_adds * self.batch_size

    def data(self, batches: int = BATCHES_PER_EPOCH) -> tuple[Tensor, Tensor]:
        generator = torch.Generator().manual_seed(0)
        shape, rows = (BATCHES_PER_EPOCH * self.batch_size, *self.sample), batches * self.batch_size
        if self.loss is next_character:
            text = torch.randint(CHARACTERS, shape, generator=generator)[:rows]
            return text, text.roll(-1, 1)
        x = torch.randn(shape, generator=generator)
        return x[:rows], torch.randn(len(x), self.outputs, generator=generator)[:rows]


def normed_mlp(width: int) -> nn.Module:
    def block(inputs: int) -> list[nn.Module]:
        return [nn.Linear(inputs, width), nn.LayerNorm(width), nn.GELU()]

    return nn.Sequential(*block(16), *block(width), nn.Linear(width, 6))


class SwiGlu(nn.Module):
    def __init__(self, width: int = 64, hidden: int = 128) -> None:
        super().__init__()
        self.embed, self.head = nn.Linear(16, width), nn.Linear(width, 6)
        self.gate, self.up, self.down = (
            nn.Linear(width, hidden),
            nn.Linear(width, hidden),
            nn.Linear(hidden, width),
        )
        self.dropout = nn.Dropout(0.1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.embed(x)
        return self.head(x + self.down(self.dropout(F.silu(self.gate(x)) * self.up(x))))


class Recurrent(nn.Module):
    def __init__(self, kind: type[nn.GRU | nn.LSTM], width: int, layers: int) -> None:
        super().__init__()
        self.cells, self.head = kind(3, width, layers, batch_first=True), nn.Linear(width, 2)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.cells(x)[0][:, -1])


class PreNormTransformer(TransformerTiny):
    def __init__(self, width: int = 96) -> None:
        super().__init__(width=width, layers=0)
        for _ in range(2):
            self.layers.append(
                nn.TransformerEncoderLayer(width, 2, 2 * width, 0.1, batch_first=True, norm_first=True)
            )


class CharacterModel(nn.Module):
    def __init__(self, width: int = 64, length: int = 64) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(CHARACTERS, width), nn.Linear(width, CHARACTERS)
        self.positions = nn.Parameter(0.02 * torch.randn(length, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, 2 * width, 0.0, batch_first=True) for _ in range(2)
        )
        self.register_buffer("future", nn.Transformer.generate_square_subsequent_mask(length))

    def forward(self, text: Tensor) -> Tensor:
        x = self.embed(text) + self.positions
        for layer in self.layers:
            x = layer(x, self.future, is_causal=True)
        return self.head(x)


class HandAttention(nn.Module):
    def __init__(self, width: int = 32, length: int = 32) -> None:
        super().__init__()
        self.embed, self.head = nn.Linear(1, width), nn.Linear(width, 1)
        self.positions = nn.Parameter(0.02 * torch.randn(length, width))
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        x = self.embed(x) + self.positions
        scores = self.query(x) @ self.key(x).transpose(1, 2) / x.shape[-1] ** 0.5
        return self.head((x + self.out(scores.softmax(-1) @ self.value(x))).mean(1))


class SignalNet(nn.Sequential):
    """The CNN of the MNIST-1D paper."""

    def __init__(self, width: int = 25) -> None:
        super().__init__(
            *(nn.Conv1d(1, width, 5, 2, 1), nn.ReLU()),
            *(nn.Conv1d(width, width, 3, 2, 1), nn.ReLU()),
            *(nn.Conv1d(width, width, 3, 2, 1), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(5 * width, 10)),
        )


class LeNet(nn.Sequential):
    """Two rounds of convolution and pooling, then dense layers."""

    def __init__(self, convolutions: Sequence[nn.Conv2d], widths: Sequence[int]) -> None:
        pooled = [layer for each in convolutions for layer in (each, nn.ReLU(), nn.MaxPool2d(2))]
        dense = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
        super().__init__(*pooled, nn.Flatten(), *dense[:-1])


def wide_lenet() -> LeNet:
    return LeNet([nn.Conv2d(1, 16, 3, padding=1), nn.Conv2d(16, 32, 3, padding=1)], [512, 64, 10])


def lenet5() -> LeNet:
    return LeNet([nn.Conv2d(1, 6, 5, padding=2), nn.Conv2d(6, 16, 5)], [64, 120, 84, 10])


def normed_convolution(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs)]


class ResNet(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.stem, self.head = nn.Sequential(*normed_convolution(3, width)), nn.Linear(width, 10)
        self.blocks = nn.ModuleList(
            nn.Sequential(*normed_convolution(width, width), nn.ReLU(), *normed_convolution(width, width))
            for _ in range(2)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x).relu()
        for block in self.blocks:
            x = (x + block(x)).relu()
        return self.head(x.mean((2, 3)))


def mlp_products(width: int) -> int:
    return width * (16 + width + 6)


def encoder_products(length: int, width: int, keys_per_query: float) -> int:
    """Two layers, each with four projections, attention, and a feed-forward block twice as wide."""
    return round(2 * length * (8 * width**2 + 2 * keys_per_query * width))


def transformer(length: int = 32, batch_size: int = 64, pattern: object = None) -> Workload:
    keys = length if pattern is None else pattern.pairs.shape[1] / length
    make_model = partial(TransformerTiny, length=length, pattern=pattern)
    return Workload(
        make_model, (length, 1), 1, encoder_products(length, 64, keys) + 2 * length * 64, batch_size
    )


REFERENCE = {
    "MLP": Workload(MlpTiny, (16,), 6, mlp_products(64)),
    "GRU": Workload(RnnSmall, (16, 3), 2, 16 * 3 * 64 * (3 + 64) + 64 * 2),
    "transformer": transformer(),
}


def modern_transformer(width: int, length: int = 64) -> Workload:
    """RoPE, RMSNorm, QK-norm and SwiGLU. Only the pairs that the causal mask allows are counted."""
    layer = 4 * width**2 + (length + 1) * width + 3 * width * 8 * round(width / 3)
    products = length * (2 * layer + width * CHARACTERS)
    return Workload(partial(Gpt, CHARACTERS, width), (length,), CHARACTERS, products, 16, next_character)


MODERN = {f"modern transformer of {width}": modern_transformer(width) for width in (32, 64)}

# As PyTorch counts a convolution: the taps that land in the padding are included.
CONVOLUTIONAL = {
    "1-D CNN": Workload(SignalNet, (1, 40), 10, 25 * (19 * 5 + (10 + 5) * 3 * 25 + 5 * 10)),
    "LeNet-like": Workload(wide_lenet, (1, 16, 16), 10, 9 * 16 * (16 * 16 + 8 * 8 * 32) + 64 * (512 + 10)),
    "LeNet-5": Workload(lenet5, (1, 16, 16), 10, 25 * 6 * (16 * 16 + 4 * 4 * 16) + 120 * (64 + 84) + 84 * 10),
    "ResNet": Workload(ResNet, (3, 8, 8), 10, 8 * 8 * 9 * 32 * (3 + 4 * 32) + 32 * 10),
}

OTHERS = {
    "MLP of 24": Workload(partial(MlpTiny, width=24), (16,), 6, mlp_products(24)),
    "MLP of 100, GELU and LayerNorm": Workload(partial(normed_mlp, 100), (16,), 6, mlp_products(100)),
    "MLP of 256, batch 256": Workload(partial(MlpTiny, width=256), (16,), 6, mlp_products(256), 256),
    "MLP of 64, batch 16": Workload(MlpTiny, (16,), 6, mlp_products(64), 16),
    "SwiGLU with dropout": Workload(SwiGlu, (16,), 6, 64 * (16 + 3 * 128 + 6)),
    "LSTM of 48": Workload(partial(Recurrent, nn.LSTM, 48, 1), (16, 3), 2, 16 * 4 * 48 * (3 + 48) + 48 * 2),
    "two-layer GRU of 32": Workload(
        partial(Recurrent, nn.GRU, 32, 2), (16, 3), 2, 16 * 3 * 32 * (3 + 96) + 32 * 2
    ),
    "pre-norm transformer of 96, dropout": Workload(
        PreNormTransformer, (32, 1), 1, encoder_products(32, 96, 32) + 2 * 32 * 96
    ),
    # Only the pairs that the causal mask allows are counted.
    "causal character model": Workload(
        CharacterModel,
        (64,),
        CHARACTERS,
        encoder_products(64, 64, 32.5) + 64 * 64 * CHARACTERS,
        64,
        next_character,
    ),
    "attention by hand": Workload(HandAttention, (32, 1), 1, 32 * 32 * (1 + 4 * 32 + 2 * 32) + 32),
}


def dense_and_sparse(length: int) -> tuple[Workload, Workload]:
    """With 2,048 positions in a batch, and the gain_sparse study's 51 edges to 32 positions."""
    pattern = GainGraph.random(length, Cyclic(4), edges=round(length * 51 / 32), seed=0).pattern()
    return transformer(length, 2048 // length), transformer(length, 2048 // length, pattern)


GAIN_SPARSE = {f"gain-sparse transformer on {n:,} positions": dense_and_sparse(n) for n in (32, 256, 1024)}

WIDE_MLP = Workload(partial(MlpTiny, width=1024), (16,), 6, mlp_products(1024), 512)
