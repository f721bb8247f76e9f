"""Image classification on a user's folders, ZIP file, CIFAR files or NPZ file."""

import contextlib
import math
import zipfile
from collections.abc import Callable, Iterator
from os import PathLike
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np

from stagebench.command import print_note
from stagebench_kernels.errors import InputError

from .copies import find_copies
from .cut import SPLITS, TRAIN, Cut, Ties
from .image_folders import files_in_zip, files_on_disk, from_folders
from .image_sources import Images, from_cifar, from_npz, is_cifar_file
from .memory_check import require_memory
from .pixels import Size, resized
from .splitting import as_floats, as_groups, numbered_labels
from .supervised import check_metric, supervised_track
from .track import Splits, Track


def image_track(
    path: str | PathLike[str],
    size: int | Size | None = None,
    *,
    groups: Callable[[Path], Any] | Literal[False] | None = None,
    metric: str = "loss",
    name: str | None = None,
) -> Track:
    """Classify images. x is [n, channels, height, width], standardised by the training split's channels.

    path: a folder or a ZIP file with a folder per class, with or without train/, val/ and test/ above them;
        CIFAR's binary files; or an NPZ file. A missing split is cut from the training images.
    size: a side, or (height, width), to which every image is scaled. Without it all must have one size.
    groups: a function from an image's path to an id, such as its patient's. Images with one id share their
        split, as copies do. False says that folders within a class mean nothing.
    metric: "loss" (cross-entropy) or "accuracy".
    """
    if not isinstance(path, str | PathLike):
        raise InputError(f"image_track needs a path, not a {type(path).__name__}: see track_from_dataset")
    check_metric("classification", metric)
    path, size = Path(path).expanduser(), _checked(size)
    with _opened(path, size) as images:
        labels, y = numbered_labels(images.labels, images.splits, images.describe)
        ids, pixels = _groups(images, groups), _read(images, size)
    ties = Ties(ids, copies=find_copies(pixels, y))
    rows, row_groups, notes = Cut().parts(images.splits, y, ties, images.describe)
    for text in notes:
        print_note(text)
    x = [pixels[own] for own in rows]
    del pixels
    mean, std = _standardize(x)
    train, validation, test = ((as_floats(part), y[own]) for part, own in zip(x, rows, strict=True))
    info = {"labels": labels, "x_mean": mean, "x_std": std}
    data = Splits(train, validation, test, classes=len(labels), info=info, **row_groups)
    return supervised_track(name or path.resolve().stem, data, "classification", metric)


def _groups(images: Images, groups: Any) -> np.ndarray | None:
    if groups is None and images.files and len(set(images.splits)) < len(SPLITS):
        _ask_about_folders(images)
    if groups is None or groups is False:
        return None
    if not callable(groups) or not images.files:
        raise InputError("groups is a function of an image file's path; for arrays, see track_from_arrays")
    return as_groups([str(groups(file)) for file in images.files], len(images.files))


def _ask_about_folders(images: Images) -> None:
    """A folder within a class often holds one patient's scans, or one film's frames."""
    rows = np.flatnonzero(images.splits == TRAIN).tolist()
    folders = {images.files[row].parent: images.labels[row] for row in rows}
    if 2 * len(set(folders.values())) < len(folders) < len(rows):
        raise InputError(
            f"the classes have folders within them, such as {max(folders, key=lambda at: len(at.parts))}. If "
            f"each holds one subject, pass groups=lambda path: path.parent.name to keep it in one split; "
            f"else pass groups=False"
        )


def _checked(size: Any) -> Size | None:
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if size is None:
        return None
    if len(sides) != 2 or not all(np.issubdtype(type(side), np.integer) and side > 0 for side in sides):
        raise InputError(f"size is a side in pixels, or (height, width), not {size!r}")
    return int(sides[0]), int(sides[1])


@contextlib.contextmanager
def _opened(path: Path, size: Size | None) -> Iterator[Images]:
    try:
        path.stat()
        if path.is_dir():
            files = list(files_on_disk(path))
            cifar = sorted(path.joinpath(*place) for place in files if is_cifar_file(place[-1]))
            if len({file.parent for file in cifar}) > 1:
                raise InputError(
                    f"{path} has CIFAR's files in several folders: name one, as in {cifar[0].parent}"
                )
            yield from_cifar(cifar) if cifar else from_folders(path, files, lambda at: _file(path, at), size)
        elif path.suffix.lower() == ".npz":
            yield from_npz(path)
        elif path.suffix.lower() == ".bin":
            yield from_cifar([path])
        elif path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as archive:
                members = files_in_zip(archive)
                if any(is_cifar_file(place[-1]) for place in members):
                    raise InputError(f"{path} holds CIFAR's binary files: unpack it")
                yield from_folders(path, list(members), lambda at: archive.open(members[at]), size)
        else:
            raise InputError(
                f"{path} is not a folder, nor a .zip, .npz or .bin file; unpack any other archive"
            )
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror or error}") from None
    except zipfile.BadZipFile as error:
        raise InputError(f"{path} is damaged: {error}") from None


def _file(root: Path, place: tuple[str, ...]) -> IO[bytes]:
    file = root.joinpath(*place)
    if not file.is_file():  # opening a pipe would wait for ever
        raise OSError("it is a broken link, or no regular file")
    return file.open("rb")


def _read(images: Images, size: Size | None) -> np.ndarray:
    """Grey images among coloured ones get equal channels."""
    count = len(images.labels)

    def allocate(shape: tuple[int, ...]) -> np.ndarray:
        what = f"{count:,} images of {' × '.join(map(str, shape))}"
        require_memory(what, 4 * count * math.prod(shape), "pass a smaller `size`, or use fewer images")
        return np.empty((count, *shape), np.float32)

    first = images.read(0)
    x = allocate((len(first), *(size or first.shape[1:])))
    for row in range(count):
        pixels = resized(images.read(row), size)
        if pixels.shape[1:] != x.shape[2:] or (
            len(pixels) != x.shape[1] and 1 not in (len(pixels), x.shape[1])
        ):
            shapes = (" × ".join(map(str, each.shape)) for each in (pixels, x[0]))
            raise InputError(
                f"{images.describe(row)} is {next(shapes)} (channels, height, width), but "
                f"{images.describe(0)} is {next(shapes)}: pass `size` to scale all images to one size"
            )
        if not np.isfinite(pixels).all():
            raise InputError(f"{images.describe(row)} has pixels that are not finite")
        if len(pixels) > x.shape[1]:
            x, grey = allocate(pixels.shape), x
            x[:row] = grey[:row]
        x[row] = pixels
    return x


def _standardize(splits: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """In place, by the first split, and without a copy of it in 64 bits."""
    train = splits[0]
    mean = train.mean((0, 2, 3), np.float64).astype(np.float32)[:, None, None]
    for part in splits:
        part -= mean
    squares = np.einsum("nchw,nchw->c", train, train, dtype=np.float64)
    std = np.sqrt(squares / train[:, 0].size).astype(np.float32)[:, None, None]
    std[np.ptp(train, (0, 2, 3)) == 0] = 1
    for part in splits:
        part /= std
    return mean, std
