"""Real data that scikit-learn ships, so that nothing is downloaded."""

from stagebench_kernels.errors import InputError

from .own import track_from_arrays
from .track import Track

_SIDE, _DARKEST = 8, 16


def digits_track(patch: int | None = None, metric: str = "loss", *, images: bool = False) -> Track:
    """1,797 handwritten digits of 8 × 8 pixels (E. Alpaydin and C. Kaynak; UCI Machine Learning Repository).

    x is [n, 64], from 0 to 1. With `patch` it is square patches in reading order, as tokens for attention:
    [n, 16, 4] for patch=2. With `images` it is [n, 1, 8, 8].
    `metric` is "loss" (cross-entropy) or "accuracy".
    """
    if patch not in (None, 1, 2, 4):
        raise InputError(f"a patch of the 8 × 8 digits has a side of 1, 2 or 4, not {patch!r}")
    if images and patch is not None:
        raise InputError("the digits come as images or as patches, not both")
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    if patch is not None:
        across = _SIDE // patch
        x = x.reshape(-1, across, patch, across, patch).swapaxes(2, 3).reshape(-1, across**2, patch**2)
    if images:
        x = x.reshape(-1, 1, _SIDE, _SIDE)
    # Standardising would magnify the border pixels, which are almost always blank.
    name = "digit_images" if images else "digits" if patch is None else "digit_patches"
    return track_from_arrays(
        x / _DARKEST, y, name=name, task="classification", metric=metric, standardize=False
    )


def diabetes_track() -> Track:
    """The progress of diabetes in 442 patients, from ten measurements: x is [n, 10], y [n, 1].

    From Efron, Hastie, Johnstone and Tibshirani, "Least Angle Regression", Annals of Statistics, 2004.
    """
    from sklearn.datasets import load_diabetes

    x, y = load_diabetes(return_X_y=True, scaled=False)  # its own scaling has seen the test rows
    return track_from_arrays(x, y, name="diabetes", task="regression")
