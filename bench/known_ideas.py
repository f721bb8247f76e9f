"""Ideas whose effect on large language models is known, each written as a user would write it."""

import sys
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from stagebench import Arm, Range
from stagebench.models import Gpt, RotaryAttention, SwiGlu

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from ladder_squared_relu import SquaredRelu, gpt_with
from optimisers import lion, muon


class Soap(torch.optim.Optimizer):
    """Adam in the eigenbases of Shampoo's two factors (Vyas et al., 2024), kept by power iteration."""

    def __init__(self, matrices, lr, beta2, weight_decay):
        super().__init__(matrices, {"lr": lr, "beta2": beta2, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                update = self.direction(self.state[weight], weight.grad.flatten(1), group["beta2"])
                weight -= group["lr"] * (update.view_as(weight) + group["weight_decay"] * weight)

    @staticmethod
    def direction(state, gradient, beta2, beta1=0.95, interval=10):
        grams = gradient @ gradient.T, gradient.T @ gradient
        if not state:  # the first gradient only gives the bases
            state.update(step=0, first=torch.zeros_like(gradient), second=torch.zeros_like(gradient))
            state["factors"] = [(1 - beta2) * gram for gram in grams]
            state["bases"] = [torch.linalg.eigh(gram.double())[1].flip(1).float() for gram in grams]
            return torch.zeros_like(gradient)
        state["step"] += 1
        left, right = state["bases"]
        state["first"].lerp_(gradient, 1 - beta1)
        state["second"].lerp_((left.T @ gradient @ right).square(), 1 - beta2)
        update = left @ (left.T @ state["first"] @ right / (state["second"].sqrt() + 1e-8)) @ right.T
        for side, (factor, gram) in enumerate(zip(state["factors"], grams, strict=True)):
            factor.lerp_(gram, 1 - beta2)
            if state["step"] % interval == 0:
                turned = factor @ state["bases"][side]
                order = (state["bases"][side] * turned).sum(0).argsort(descending=True)
                state["second"] = state["second"].index_select(side, order)
                state["bases"][side] = torch.linalg.qr(turned[:, order])[0]
        return update * ((1 - beta2 ** state["step"]) ** 0.5 / (1 - beta1 ** state["step"]))


def soap(model, lr, wd, beta2=0.999):
    hidden = [weight for weight in model.body.parameters() if weight.ndim > 1]
    others = [weight for weight in model.parameters() if not any(weight is each for each in hidden)]
    return [Soap(hidden, lr, beta2, wd), torch.optim.AdamW(others, lr, (0.9, beta2), weight_decay=wd)]


class AdaBelief(torch.optim.Optimizer):
    """Zhuang et al., 2020, with decoupled weight decay."""

    def __init__(self, parameters, lr, betas=(0.9, 0.999), weight_decay=0.0):
        super().__init__(parameters, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for weight in group["params"]:
                if not (state := self.state[weight]):
                    state.update(step=0, mean=torch.zeros_like(weight), variance=torch.zeros_like(weight))
                state["step"] += 1
                state["mean"].lerp_(weight.grad, 1 - beta1)
                state["variance"].lerp_((weight.grad - state["mean"]).square(), 1 - beta2).add_(1e-16)
                spread = (state["variance"] / (1 - beta2 ** state["step"])).sqrt()
                update = state["mean"] / (1 - beta1 ** state["step"]) / spread
                weight -= group["lr"] * (update + group["weight_decay"] * weight)


def radam(model, lr, wd, beta2=0.999):
    return torch.optim.RAdam(
        model.parameters(), lr, (0.9, beta2), weight_decay=wd, decoupled_weight_decay=True
    )


def warm_up(step, steps):
    return min((step + 1) / (0.2 * steps), 1)


def warm_up_and_decay(step, steps):
    return min(warm_up(step, steps), (steps - step) / (0.8 * steps))


def gpt(data, width, **parts):
    return Gpt(data.outputs, width, data.inputs, **parts)


class Unrotated(RotaryAttention):
    def rotate(self, x):
        return x


class LearnedPositions(Gpt):
    def __init__(self, data, width):
        super().__init__(data.outputs, width, attention=Unrotated)
        self.positions = nn.Parameter(self.stem.weight.std().item() * torch.randn(data.inputs, width))

    def features(self, tokens):
        return self.norm(self.body(self.stem(tokens) + self.positions))


class PostNorm(Gpt):
    def __init__(self, data, width):
        super().__init__(data.outputs, width, data.inputs)
        del self.norm

    def features(self, tokens):
        x = self.stem(tokens)
        for block in self.body:
            x = block.attention_norm(x + block.attention(x))
            x = block.feed_forward_norm(x + block.feed_forward(x))
        return x


def with_dropout(data, width):
    def dropping(part):
        return lambda width: nn.Sequential(part(width), nn.Dropout(0.1))

    return gpt(data, width, attention=dropping(RotaryAttention), feed_forward=dropping(SwiGlu))


class Known(NamedTuple):
    """`sign` is helps, harms or none. Without a `baseline`, the default is used."""

    title: str
    sign: str
    idea: Arm
    baseline: Arm | None = None
    on_the_suite: bool = False


RELU, GELU = Arm("ReLU", gpt_with(nn.ReLU)), Arm("GELU", gpt_with(nn.GELU))
KNOWN = {
    "muon": Known("Muon against AdamW", "helps", Arm("Muon", optimizer=muon), on_the_suite=True),
    "soap": Known("SOAP against AdamW", "helps", Arm("SOAP", optimizer=soap), on_the_suite=True),
    "decay": Known(
        "decay to zero against a constant rate",
        "helps",
        Arm("decay", schedule=warm_up_and_decay),
        Arm("constant", optimizer="adamw", schedule=warm_up),
        on_the_suite=True,
    ),
    "weight_decay": Known(
        "tuned weight decay against none",
        "helps",
        Arm("tuned", grid={"wd": Range(1e-4, 1)}),
        Arm("none", optimizer="adamw", schedule=warm_up_and_decay, grid={"wd": [0]}),
        on_the_suite=True,
    ),
    "rope": Known(
        "RoPE against learned positions", "helps", Arm("RoPE", gpt), Arm("learned", LearnedPositions)
    ),
    "swiglu": Known("SwiGLU against ReLU", "helps", Arm("SwiGLU", gpt), RELU),
    "squared_relu": Known(
        "squared ReLU against GELU", "helps", Arm("squared ReLU", gpt_with(SquaredRelu)), GELU
    ),
    "pre_norm": Known(
        "pre-norm against post-norm", "helps", Arm("pre-norm", gpt), Arm("post-norm", PostNorm)
    ),
    "sgd": Known(
        "SGD with momentum against AdamW",
        "harms",
        Arm("SGD", optimizer="sgd", grid={"momentum": [0.9]}),
        on_the_suite=True,
    ),
    "dropout": Known("dropout of 0.1", "harms", Arm("dropout", with_dropout)),
    "batch": Known("four times the batch", "harms", Arm("batch of 32", grid={"batch_size": [32]})),
    "lion": Known("Lion against AdamW", "none", Arm("Lion", optimizer=lion), on_the_suite=True),
    "adabelief": Known(
        "AdaBelief against AdamW", "none", Arm("AdaBelief", optimizer=AdaBelief), on_the_suite=True
    ),
    "radam": Known("RAdam against AdamW", "none", Arm("RAdam", optimizer=radam), on_the_suite=True),
    "gelu": Known("GELU against ReLU", "none", GELU, RELU),
    "rms_norm": Known(
        "RMSNorm against LayerNorm",
        "none",
        Arm("RMSNorm", gpt),
        Arm("LayerNorm", lambda data, width: gpt(data, width, norm=nn.LayerNorm)),
    ),
    "renamed": Known(
        "AdamW under another name", "none", Arm("renamed", optimizer=torch.optim.AdamW), on_the_suite=True
    ),
}
