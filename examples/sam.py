"""An optimiser that takes two gradients on one batch: sharpness-aware minimisation on top of Adam."""

import torch

from stagebench import Arm, Study, digits_track
from stagebench.models import MlpTiny


class Sam(torch.optim.Adam):
    """Climbs a distance rho along the gradient, and descends along the gradient that it finds there."""

    def __init__(self, parameters, lr, rho):
        super().__init__(parameters, lr)
        self.rho = rho

    @torch.no_grad()
    def step(self, closure):
        weights = self.param_groups[0]["params"]
        with torch.enable_grad():
            loss = closure()
        scale = self.rho / (torch.nn.utils.get_total_norm([weight.grad for weight in weights]) + 1e-12)
        start = [weight.clone() for weight in weights]
        for weight in weights:
            weight.add_(scale * weight.grad)
        with torch.enable_grad():
            closure()
        for weight, value in zip(weights, start, strict=True):
            weight.copy_(value)
        super().step()
        return loss


study = Study(
    "sam",
    digits_track(),
    baseline=Arm("Adam", lambda data: MlpTiny(data.inputs, data.outputs)),
    idea=Arm("SAM", optimizer=lambda model, lr, rho: Sam(model.parameters(), lr, rho), grid={"rho": [0.1]}),
)
