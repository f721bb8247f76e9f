"""Forward passes in JAX, on the parameters of the PyTorch models under their names there."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from torch import nn

from bench.models import ResNet, mse, next_character
from stagebench.models import Gpt, MlpTiny, RnnSmall, TransformerTiny

Weights = dict[str, Array]


def linear(w: Weights, name: str, x: Array) -> Array:
    return x @ w[name + "weight"].T + w[name + "bias"]


def mlp(w: Weights, x: Array) -> Array:
    for name in ("features.0.", "features.2."):
        x = jax.nn.relu(linear(w, name, x))
    return linear(w, "head.", x)


def gru(w: Weights, x: Array) -> Array:
    def step(hidden: Array, inputs: Array) -> tuple[Array, None]:
        given = jnp.split(inputs, 3, -1)
        carried = jnp.split(hidden @ w["gru.weight_hh_l0"].T + w["gru.bias_hh_l0"], 3, -1)
        reset, update = jax.nn.sigmoid(given[0] + carried[0]), jax.nn.sigmoid(given[1] + carried[1])
        candidate = jnp.tanh(given[2] + reset * carried[2])
        return candidate + update * (hidden - candidate), None

    inputs = x.swapaxes(0, 1) @ w["gru.weight_ih_l0"].T + w["gru.bias_ih_l0"]
    last, _ = jax.lax.scan(step, jnp.zeros((len(x), w["gru.weight_hh_l0"].shape[1])), inputs)
    return linear(w, "head.", last)


def layer_norm(w: Weights, name: str, x: Array) -> Array:
    centred = x - x.mean(-1, keepdims=True)
    scale = jax.lax.rsqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)
    return centred * scale * w[name + "weight"] + w[name + "bias"]


def transformer(w: Weights, x: Array, heads: int = 2) -> Array:
    batch, length, _ = x.shape
    x = (linear(w, "embed.", x) + w["positions"]).reshape(batch * length, -1)
    for layer in ("layers.0.", "layers.1."):
        packed = linear(w, layer + "self_attn.in_proj_", x).reshape(batch, length, 3, heads, -1)
        q, k, v = packed.transpose(2, 0, 3, 1, 4)
        mixed = jax.nn.softmax(q @ k.swapaxes(2, 3) * q.shape[-1] ** -0.5) @ v
        attended = linear(w, layer + "self_attn.out_proj.", mixed.swapaxes(1, 2).reshape(x.shape))
        x = layer_norm(w, layer + "norm1.", x + attended)
        widened = jax.nn.relu(linear(w, layer + "linear1.", x))
        x = layer_norm(w, layer + "norm2.", x + linear(w, layer + "linear2.", widened))
    return linear(w, "head.", x.reshape(batch, -1))


def rms_norm(x: Array) -> Array:
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + jnp.finfo(x.dtype).eps)


def gpt(model: Gpt, w: Weights, tokens: Array) -> Array:
    rotary, (batch, length) = model.body[0].attention, tokens.shape
    cos, sin, past = rotary.cos.numpy(), rotary.sin.numpy(), jnp.tri(length, dtype=bool)

    def rotated(x: Array) -> Array:
        first, second = jnp.split(rms_norm(x), 2, -1)
        return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], -1)

    x = w["stem.weight"][tokens.reshape(-1)]
    for layer in ("body.0.", "body.1."):
        packed = (rms_norm(x) * w[layer + "attention_norm.weight"]) @ w[layer + "attention.qkv.weight"].T
        q, k, v = packed.reshape(batch, length, 3, -1, rotary.head_size).transpose(2, 0, 3, 1, 4)
        scores = (
            rotated(q) @ rotated(k).swapaxes(2, 3) * (float(rotary.query_gain[0]) / rotary.head_size**0.5)
        )
        mixed = jax.nn.softmax(jnp.where(past, scores, -jnp.inf)) @ v
        x += mixed.swapaxes(1, 2).reshape(x.shape) @ w[layer + "attention.out.weight"].T
        wide = (rms_norm(x) * w[layer + "feed_forward_norm.weight"]) @ w[layer + "feed_forward.up.weight"].T
        gate, value = jnp.split(wide, 2, -1)
        x += (jax.nn.silu(gate) * value) @ w[layer + "feed_forward.down.weight"].T
    return ((rms_norm(x) * w["norm.weight"]) @ w["head.weight"].T).reshape(batch, length, -1)


def convolution(layer: nn.Conv1d | nn.Conv2d, w: Weights, name: str, x: Array) -> Array:
    axes = "HW"[: x.ndim - 2]
    layouts = f"N{axes}C", f"OI{axes}", f"N{axes}C"
    padding = [(n, n) for n in layer.padding]
    y = jax.lax.conv_general_dilated(x, w[name + "weight"], layer.stride, padding, dimension_numbers=layouts)
    return y if layer.bias is None else y + w[name + "bias"]


def batch_norm(w: Weights, name: str, x: Array) -> Array:
    """It keeps no running statistics, which only favours JAX."""
    centred = x - x.mean((0, 1, 2))
    scale = jax.lax.rsqrt((centred * centred).mean((0, 1, 2)) + 1e-5)
    return centred * (scale * w[name + "weight"]) + w[name + "bias"]


def max_pool(x: Array) -> Array:
    """Two by two. XLA differentiates this form several times faster than `reduce_window`."""
    samples, height, width, channels = x.shape
    return x.reshape(samples, height // 2, 2, width // 2, 2, channels).max((2, 4))


def in_sequence(layers: nn.Module, w: Weights, prefix: str, x: Array) -> Array:
    """With channels last."""
    for number, layer in layers.named_children():
        name = f"{prefix}{number}."
        x = {
            nn.Conv1d: partial(convolution, layer, w, name),
            nn.Conv2d: partial(convolution, layer, w, name),
            nn.BatchNorm2d: partial(batch_norm, w, name),
            nn.Linear: partial(linear, w, name),
            nn.MaxPool2d: max_pool,
            nn.ReLU: jax.nn.relu,
            nn.Flatten: lambda x: jnp.moveaxis(x, -1, 1).reshape(len(x), -1),
        }[type(layer)](x)
    return x


def resnet(model: ResNet, w: Weights, x: Array) -> Array:
    x = jax.nn.relu(in_sequence(model.stem, w, "stem.", jnp.moveaxis(x, 1, -1)))
    for number, block in enumerate(model.blocks):
        x = jax.nn.relu(x + in_sequence(block, w, f"blocks.{number}.", x))
    return linear(w, "head.", x.mean((1, 2)))


def forward_of(model: nn.Module) -> Callable[[Weights, Array], Array]:
    if isinstance(model, nn.Sequential):
        return lambda w, x: in_sequence(model, w, "", jnp.moveaxis(x, 1, -1))
    by_type = {MlpTiny: mlp, RnnSmall: gru, TransformerTiny: transformer, ResNet: partial(resnet, model)}
    return (by_type | {Gpt: partial(gpt, model)})[type(model)]


LOSSES = {
    mse: lambda predicted, y: jnp.mean((predicted - y) ** 2),
    next_character: lambda scores, y: (
        -jnp.take_along_axis(jax.nn.log_softmax(scores), y[..., None], -1).mean()
    ),
}
