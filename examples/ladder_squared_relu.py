"""Squared ReLU against GELU in a language model's feed-forward layers, on the ladder."""

from torch import nn

from stagebench import Arm, ladder
from stagebench.models import Gpt


class SquaredRelu(nn.Module):
    def forward(self, x):
        return x.relu().square()


def gpt_with(activation):
    def feed_forward(width):
        up, down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)
        return nn.Sequential(up, activation(), down)

    return lambda data, width: Gpt(data.outputs, width, data.inputs, feed_forward=feed_forward)


def study():
    idea, baseline = Arm("squared ReLU", gpt_with(SquaredRelu)), Arm("GELU", gpt_with(nn.GELU))
    return ladder("ladder_squared_relu", idea, baseline)
