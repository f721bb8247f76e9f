"""A picture of a pattern."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

# Longer patterns share cells, so the picture's cost follows the pairs, and no pair is smaller than a pixel.
MOST_CELLS = 256


def draw_pairs(pairs: np.ndarray, shape: tuple[int, int]) -> Figure:
    queries, keys = max(shape[0], 1), max(shape[1], 1)
    rows, columns = min(queries, MOST_CELLS), min(keys, MOST_CELLS)
    cells = np.zeros((rows, columns))
    cells[pairs[0] * rows // queries, pairs[1] * columns // keys] = 1
    figure = Figure(figsize=(5, 5), dpi=120, layout="constrained")
    axes = figure.subplots()
    extent = (-0.5, keys - 0.5, queries - 0.5, -0.5)
    axes.imshow(cells, cmap="Blues", vmin=0, vmax=1, extent=extent, interpolation="nearest", aspect="auto")
    title = f"{pairs.shape[1]:,} pairs, density {pairs.shape[1] / (queries * keys):.3g}"
    axes.set(xlabel="key", ylabel="query", title=title)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(nbins=6, integer=True))
    return figure
