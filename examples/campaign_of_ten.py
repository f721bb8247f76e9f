"""Ten ideas, one after another, on the ladder's first width. Each that helps joins the baseline.

python examples/campaign_of_ten.py
stagebench campaign examples/campaign_of_ten.py board
"""

import torch.nn.functional as F
from ladder_squared_relu import SquaredRelu
from optimisers import muon
from torch import nn

from stagebench import Arm, Campaign, ladder
from stagebench.models import Gpt, SwiGlu


def squared_relu(width):
    up, down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)
    return nn.Sequential(up, SquaredRelu(), down)


def gpt(data, width, layers=2, feed_forward="SwiGLU", norm="RMSNorm"):
    """An idea's own model would replace the baseline's. Keywords like these add up."""
    part = {"SwiGLU": SwiGlu, "squared ReLU": squared_relu}[feed_forward]
    return Gpt(data.outputs, width, data.inputs, layers=layers, feed_forward=part, norm=getattr(nn, norm))


def smoothed(model, x, y):
    return F.cross_entropy(model(x).flatten(0, 1), y.flatten(), label_smoothing=0.1)


def with_z_loss(model, x, y):
    scores = model(x).flatten(0, 1)
    return F.cross_entropy(scores, y.flatten()) + 1e-4 * scores.logsumexp(-1).square().mean()


IDEAS = [
    Arm("nothing"),
    Arm("SGD", optimizer="sgd", grid={"lr": [0.1, 0.3, 1.0]}),
    Arm("constant rate", schedule=False),
    Arm("label smoothing", loss=smoothed),
    Arm("z-loss", loss=with_z_loss),
    Arm("LayerNorm", grid={"norm": ["LayerNorm"]}),
    Arm("squared ReLU", grid={"feed_forward": ["squared ReLU"]}),
    Arm("clipping", grid={"clip": [1.0]}),
    Arm("Muon", optimizer=muon),
    Arm("one layer", grid={"layers": [1]}),
]

campaign = Campaign("campaign_of_ten", ladder, Arm("GPT", gpt), widths=[16])

if __name__ == "__main__":
    for idea in IDEAS:
        print(result := campaign.test(idea, quiet=True), flush=True)
        if result.verdict == "helps":
            campaign.accept(idea.name)
    if any(row["accepted"] for row in campaign.leaderboard()):
        print(campaign.confirm(quiet=True))
    print(f"page: {campaign.folder / 'board.html'}")
