"""Forward passes in JAX, on the parameters of stagebench.models under their PyTorch names."""

import jax
import jax.numpy as jnp
from jax import Array

from stagebench.models import MlpTiny, RnnSmall, TransformerTiny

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


FORWARD = {MlpTiny: mlp, RnnSmall: gru, TransformerTiny: transformer}
