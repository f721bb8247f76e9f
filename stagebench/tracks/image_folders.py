"""Finds the images, their classes and their splits in a tree of folders, on disk or in a ZIP file."""

import os
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
from PIL import UnidentifiedImageError

from stagebench.command import print_note
from stagebench_kernels.errors import InputError

from .cut import TRAIN
from .image_sources import Images
from .pixels import SUFFIXES, Size, decode
from .splitting import is_name_of_split, split_named

Place = tuple[str, ...]  # a file's folders and its name, from the root

_CLUTTER = {"__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini", "icon\r"}
_LAYOUT = "give each class a folder, as in cat/1.png, or in train/cat/1.png and test/cat/2.png"


def files_on_disk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Place]:
    """Follows links, but not in a circle."""
    if (real := folder.resolve()) not in above:
        for entry in list(os.scandir(folder)):
            if _is_clutter(entry.name):
                continue
            if entry.is_dir():
                yield from ((entry.name, *place) for place in files_on_disk(Path(entry), (*above, real)))
            else:
                yield (entry.name,)


def files_in_zip(archive: zipfile.ZipFile) -> dict[Place, str]:
    """Each file's name in the archive. Some programs on Windows write those with backslashes."""
    places = {
        tuple(name.replace("\\", "/").removeprefix("./").split("/")): name for name in archive.namelist()
    }
    return {place: name for place, name in places.items() if place[-1] and not any(map(_is_clutter, place))}


def from_folders(
    root: Path, files: Sequence[Place], open_file: Callable[[Place], IO[bytes]], size: Size | None
) -> Images:
    places = sorted((place for place in files if place[-1].lower().endswith(SUFFIXES)), key=_spelled)
    if not places:
        if any(place[-1] in ("batches.meta", "data_batch_1", "meta") for place in files):
            raise InputError(
                f"{root} holds CIFAR's pickles, which could run any code: get its binary version"
            )
        raise InputError(f"{root} holds no images ({', '.join(SUFFIXES)}): {_LAYOUT}")
    sorted_out = _classes_and_splits(root, [_spelled(place)[:-1] for place in places])
    kept = [place for place, found in zip(places, sorted_out, strict=True) if found]
    _note_left_out(root, sorted(set(places) - set(kept)), "as they are in no class's folder")
    above = {place[:-2] for place in kept}  # a whole class may be of another kind
    others = sorted(place for place in set(files) - set(places) if place[1:] and place[:-2] in above)
    _note_left_out(root, others, "as they are no images of a known kind")

    def describe(index: int) -> str:
        return str(root.joinpath(*kept[index]))

    def read(index: int) -> np.ndarray:
        try:
            with open_file(kept[index]) as file:
                return decode(file, size)
        except UnidentifiedImageError:
            raise InputError(f"{describe(index)} is damaged, or is no image: replace or remove it") from None
        except Exception as error:  # each decoder has its own
            raise InputError(f"cannot read {describe(index)} ({error}): replace or remove it") from None

    labels, splits = zip(*filter(None, sorted_out), strict=True)
    return Images(
        np.array(labels), np.array(splits), read, describe, [root.joinpath(*place) for place in kept]
    )


def _classes_and_splits(root: Path, folders: Sequence[Place]) -> list[tuple[str, int] | None]:
    """Of each image, from the folders that it lies in. None where they give it no class."""
    distinct = set(folders)
    start = 0  # past the folders that only wrap the rest
    while len(names := {path[start] for path in distinct if len(path) > start}) == 1:
        start += 1
    if not names:
        raise InputError(f"{root} has the images of one class at most: {_LAYOUT}")
    paths = {path: path[start:] for path in distinct if len(path) > start}
    splits_below = all(len(path) > 1 and split_named(path[1]) is not None for path in paths.values())
    if splits_below and any(split_named(name) is None for name in names):  # cat/train/ and cat/test/
        paths = {key: (path[1], path[0]) for key, path in paths.items()}
        names = {path[0] for path in paths.values()}
    splits = {name: split for name in sorted(names) if (split := split_named(name)) is not None}
    # A folder named `train` with images directly in it may well hold pictures of trains.
    nested = {splits[path[0]] for path in paths.values() if path[0] in splits and len(path) > 1}
    if not nested and len(splits) < len(names) and len(set(splits.values())) < 2:
        for name, split in splits.items():
            if split != TRAIN and is_name_of_split(name):
                raise InputError(
                    f"the folder {name!r} in {root} stands among the classes: if it is one, rename it; else "
                    f"{_LAYOUT}"
                )
            print_note(f"the folder {name!r} in {root} is taken for a class, not for a split")
        return [(paths[path][0], TRAIN) if path in paths else None for path in folders]
    if TRAIN not in nested or len(splits) == 1 or len(set(splits.values())) < len(splits):
        listed = ", ".join(sorted(names)[:8]) + ", ..." * (len(names) > 8)
        raise InputError(f"cannot tell the classes from the splits in {root}, which has {listed}: {_LAYOUT}")
    found: dict[Place, tuple[str, int]] = {}
    for name, split in splits.items():
        own = {key: path[1:] for key, path in paths.items() if path[0] == name}
        # Unpacking train.zip into train/ gives train/train/.
        twice = all(len(path) > 1 and path[0] == name for path in own.values())
        found |= {key: (path[twice], split) for key, path in own.items() if path}
    return [found.get(path) for path in folders]


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER


def _spelled(place: Place) -> Place:
    """macOS stores an accented letter as two characters."""
    return tuple(unicodedata.normalize("NFC", part) for part in place)


def _note_left_out(root: Path, places: Sequence[Place], why: str) -> None:
    if places:
        commonest = Counter(place[:-1] for place in places).most_common(1)[0][0]
        example = next(place for place in places if place[:-1] == commonest)
        print_note(f"{len(places):,} of the files are left out, {why}; one is {root.joinpath(*example)}")
