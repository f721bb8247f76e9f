"""Convolution, pooling, resizing and the normalisation of channels."""

import torch.nn.functional as F

SIGNAL, IMAGE = (4, 6, 11), (4, 6, 5, 7)
WEIGHTS, BIAS = (19, 6, 3, 2), (19,)


def residual_block(x, first, second, gain, shift):
    x = F.conv2d(x, first / 7, padding=1).relu()
    y = F.batch_norm(F.conv2d(x, second / 7, padding=1), None, None, gain, shift, training=True)
    y += x
    return y.relu_().mean((2, 3))


def written_through_a_view(x, weights):
    y = F.conv2d(x, weights)
    y.view(4, -1)[:, ::3] = 0.5
    y.contiguous().mul_(2)
    apart = y.permute(0, 2, 3, 1).contiguous()
    apart += 1
    y.flatten(2)[:, 1:3].tanh_()
    return y, apart


def pooled_with_positions(pool, *arguments, **options):
    def function(x):
        maxima, positions = pool(x, *arguments, **options, return_indices=True)
        return maxima, positions.float()

    return function


def resized(**options):
    return lambda x: F.interpolate(x, **options)


TABLE = {
    "conv1d": (lambda x, w, b: F.conv1d(x, w, b, 2, 3, 2).relu(), [SIGNAL, (19, 6, 3), BIAS]),
    "conv1d, causal and depthwise": (
        lambda x, w, b: F.silu(F.conv1d(x.transpose(1, 2), w, b, padding=3, groups=11)[..., :6]),
        [SIGNAL, (11, 1, 4), (11,)],
    ),
    "conv2d, same": (lambda x, w, b: F.conv2d(x, w, b, padding="same", dilation=2), [IMAGE, WEIGHTS, BIAS]),
    "conv2d, one image": (lambda x, w: F.conv2d(x, weight=w, padding="valid"), [(6, 5, 7), WEIGHTS]),
    "conv2d, groups": (lambda x, w: F.conv2d(x, w, None, (2, 1), 1, groups=2), [IMAGE, (10, 3, 3, 3)]),
    "conv2d, two filters a channel": (lambda x, w: F.conv2d(x, w, groups=6), [IMAGE, (12, 1, 3, 3)]),
    "conv2d, written through a view": (written_through_a_view, [IMAGE, WEIGHTS]),
    "conv_transpose1d": (lambda x, w, b: F.conv_transpose1d(x, w, b, 3, 1, 2), [SIGNAL, (6, 19, 2), BIAS]),
    "conv_transpose2d": (lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, groups=3), [IMAGE, (6, 2, 4, 3)]),
    "residual block": (residual_block, [IMAGE, (6, 6, 3, 3), (6, 6, 3, 3), (6,), (6,)]),
    "instance_norm": (lambda x, w, b: F.instance_norm(x, weight=w, bias=b), [IMAGE, (6,), (6,)]),
    "max_pool1d": (lambda x: F.max_pool1d(x, 3, 2, 1), [SIGNAL]),
    "max_pool2d, ties": (pooled_with_positions(lambda x, **o: F.max_pool2d(x.relu(), 3, 2, 1, **o)), [IMAGE]),
    "avg_pool1d": (lambda x: F.avg_pool1d(x, 2), [SIGNAL]),
    "avg_pool2d": (lambda x: F.avg_pool2d(x, 3, 2, 1, True, False), [IMAGE]),
    "adaptive_avg_pool": (
        lambda x: (
            F.adaptive_avg_pool2d(x, 1),
            F.adaptive_avg_pool2d(x, (3, 9)),
            F.adaptive_avg_pool1d(x[0], 7),
        ),
        [IMAGE],
    ),
    "adaptive_max_pool2d": (pooled_with_positions(F.adaptive_max_pool2d, (3, None)), [IMAGE]),
    "nearest": (resized(scale_factor=(2, 1.5)), [IMAGE]),
    "linear": (resized(size=17, mode="linear", align_corners=True), [SIGNAL]),
    "bilinear": (resized(scale_factor=1.7, mode="bilinear"), [IMAGE]),
    "bicubic, antialiased": (resized(size=(8, 3), mode="bicubic", antialias=True), [IMAGE]),
    "pad, by repeats": (
        lambda x: tuple(F.pad(x, (2, -1, 1, 3), mode) for mode in ("reflect", "replicate", "circular")),
        [IMAGE],
    ),
    "unfold": (lambda x: F.unfold(x, (2, 3), (2, 1), 1, 2), [IMAGE]),
    "fold": (lambda x: F.fold(x, (4, 5), (2, 3), padding=1, stride=(1, 2)), [(4, 12, 15)]),
    "pixel_shuffle": (lambda x: (F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2)), [(4, 8, 2, 6)]),
    "conv3d": (
        lambda x, w, b: (
            F.conv3d(x, w, b, (2, 1, 2), (1, 0, 1), (2, 1, 1), 2),
            F.conv3d(x[0, :3], w, padding="same"),
        ),
        [(2, 6, 7, 4, 5), (4, 3, 3, 3, 1), (4,)],
    ),
}
