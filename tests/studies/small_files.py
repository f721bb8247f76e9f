"""Writes a small, learnable folder of images, graph and text, under the names of the real ones."""

import numpy as np
from PIL import Image


def write_small_files(folder):
    rng = np.random.default_rng(0)
    for number in range(60):
        pixels = rng.integers(160, size=(8, 8, 3), dtype=np.uint8)
        pixels[..., number % 3] += 90
        path = folder / "cifar10" / "rgb"[number % 3] / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    nodes = np.arange(60)
    edges = np.stack([nodes, (nodes + 3) % 60])
    words = rng.random((60, 9)) < np.where(np.arange(9) % 3 == nodes[:, None] % 3, 0.8, 0.2)
    np.savez(folder / "cora.npz", x=words, y=nodes % 3, edge_index=np.hstack([edges, edges[::-1]]))
    (folder / "shakespeare.txt").write_text("the quick brown fox jumps over the lazy dog. " * 60)
    return folder
