"""Image models of many families, unchanged, on the native engine against the plain loop."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.libraries.public_code import IMAGES, LABELS, classify, vision
from tests.training.plain import assert_losses, loop, short

import timm  # isort: skip
from torchvision import models  # isort: skip  (public_code makes it importable)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.top, self.middle, self.bottom = self.block(3, 4), self.block(4, 8), self.block(8, 8)
        self.up, self.joined = nn.ConvTranspose2d(16, 4, 2, 2), self.block(8, 4)
        self.head = nn.Conv2d(4, 3, 1)

    @staticmethod
    def block(inputs, outputs):
        layer = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False, padding_mode="reflect")
        return nn.Sequential(layer, nn.InstanceNorm2d(outputs, affine=True), nn.LeakyReLU(0.2, inplace=True))

    def forward(self, x):
        top = self.top(x)
        middle = self.middle(F.max_pool2d(top, 2))
        bottom = F.interpolate(self.bottom(F.avg_pool2d(middle, 2)), scale_factor=2, mode="bilinear")
        return self.head(self.joined(torch.cat([top, self.up(torch.cat([middle, bottom], 1))], 1)))


def vgg():
    features = models.vgg.make_layers([8, "M", 8, 512, "M"], batch_norm=True)
    model = models.VGG(features, init_weights=False, dropout=0.0)
    model.classifier = nn.Linear(512 * 7 * 7, 3)
    return model


def frozen_statistics():
    """As in fine-tuning."""
    model = vision("resnet10t", channels=(8, 8, 8, 8), stem_width=8)()
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.eval().train = lambda mode=True: None
    return model


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.01)


_STILL = {"drop_path_rate": 0.0}
_SWIN = {
    "img_size": 16,
    "patch_size": 2,
    "window_size": 2,
    "embed_dim": 8,
    "depths": (2, 1),
    "num_heads": (1, 2),
}
FAMILIES = {
    "ResNet": vision("test_resnet", zero_init_last=False, output_stride=8),
    "ResNet, frozen statistics": frozen_statistics,
    "EfficientNet": vision("test_efficientnet"),
    "EfficientNet, padded as in TensorFlow": vision("test_efficientnet", pad_type="same"),
    "DenseNet": vision("densenet121", growth_rate=4, block_config=(2, 2)),
    "RegNet": lambda: models.RegNet(
        models.regnet.BlockParams([1, 1], [8, 16], [4, 4], [1, 1], [2, 2], 0.25), 3
    ),
    "NFNet": vision("test_nfnet"),
    "ConvNeXt V2": vision("convnextv2_atto", depths=(1, 1, 1, 1), dims=(8, 8, 8, 8), patch_size=1),
    "Swin": vision("swin_tiny_patch4_window7_224", **_SWIN, **_STILL),
    "MLP-Mixer": lambda: timm.models.MlpMixer(3, img_size=16, patch_size=4, num_blocks=1, embed_dim=16),
    "VGG": vgg,
    "U-Net": UNet,
}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_model_trains_on_native_as_in_a_plain_loop(name):
    """With SGD, as Adam amplifies the rounding noise in the zero gradient of a bias before BatchNorm."""
    data = IMAGES, IMAGES.argmax(1) if name == "U-Net" else LABELS
    (run,) = short(FAMILIES[name], data, classify, epochs=1, engine="native", optimizer="sgd")
    model, losses = loop(FAMILIES[name], data, classify, epochs=1, optimizer=sgd)
    assert_losses(run.losses, losses, 1e-3)
    with torch.no_grad():
        assert_losses(classify(run.model.eval(), *data), classify(model, *data), 1e-2)
