import pickle
import shutil
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image

from stagebench import InputError, image_track
from stagebench_kernels import resources

CLASSES = ("bär", "cat", "dog")
PIXELS = np.random.default_rng(0).integers(256, size=(45, 6, 5, 3), dtype=np.uint8)
LABELS = np.repeat(np.arange(3), 15)
SPLIT = np.tile([0] * 10 + [1] * 2 + [2] * 3, 3)


def write(
    root, place="{split}/{label}/{i:02}.png", splits=("train", "val", "test"), pixels=PIXELS, save=None
):
    for i, image in enumerate(pixels):
        path = root / place.format(split=splits[SPLIT[i]], label=CLASSES[LABELS[i]], i=i)
        path.parent.mkdir(parents=True, exist_ok=True)
        save(image, path) if save else Image.fromarray(image).save(path)
    return root


def parts(track):
    return track.data.train, track.data.validation, track.data.test


def unscaled(track, x):
    return (x.numpy() * track.data.info["x_std"] + track.data.info["x_mean"]) * 255


def assert_holds(track, pixels=PIXELS):
    for split, (x, y) in enumerate(parts(track)):
        np.testing.assert_allclose(
            unscaled(track, x), pixels[split == SPLIT].transpose(0, 3, 1, 2), atol=1e-3
        )
        assert y.tolist() == LABELS[split == SPLIT].tolist()


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"splits": ("Training", "valid", "TEST"), "place": "{split}/{label}/{i:02}.PNG"},
        {
            "splits": ("seg_train", "seg_dev", "seg_test"),
            "place": "download/{split}/{split}/{label}/{i:02}.bmp",
        },
        {"place": "{split}/{label}/images/{i:02}.tiff"},
        {"place": "{label}/{split}/{i:02}.ppm"},
    ],
)
def test_every_layout_gives_the_same_tensors_also_zipped(tmp_path, layout, capsys):
    root = write(tmp_path / "pets", **layout)
    for folder in {file.parent for file in root.rglob("*.*")}:
        (folder / ".ipynb_checkpoints").mkdir()
        for name in ("._01.png", ".DS_Store", "Thumbs.db", ".ipynb_checkpoints/01.png"):
            (folder / name).write_bytes(b"\0")
    write(root / "__MACOSX")
    for path in (root, shutil.make_archive(root, "zip", root)):
        track = image_track(path)
        assert_holds(track)
        assert (track.name, track.data.info["labels"]) == ("pets", list(CLASSES))
    assert not capsys.readouterr().err


def turned(image, path):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown a quarter turn clockwise
    Image.fromarray(np.rot90(image)).save(path, exif=exif)


@pytest.mark.parametrize(
    ("grey", "save"),
    [
        (False, lambda image, path: Image.fromarray(image).convert("RGBA").save(path)),
        (False, lambda image, path: Image.fromarray(image).quantize().save(path)),
        (False, turned),
        (True, None),
        (True, lambda image, path: Image.fromarray(image).convert("LA").save(path)),
        (True, lambda image, path: Image.fromarray(image).convert("P").save(path, "GIF")),
        (True, lambda image, path: Image.fromarray(image.astype(np.uint16) * 257).save(path)),
        (True, lambda image, path: Image.fromarray(image.astype(np.uint16) * 257).save(path, "PPM")),
    ],
)
def test_every_way_to_store_an_image_gives_its_pixels(tmp_path, grey, save):
    track = image_track(write(tmp_path, pixels=PIXELS[..., 0] if grey else PIXELS, save=save))
    assert_holds(track, PIXELS[..., :1] if grey else PIXELS)


def test_grey_images_among_coloured_ones_and_transparency(tmp_path):
    write(tmp_path)
    Image.fromarray(PIXELS[0, ..., 0]).save(tmp_path / "train/bär/00.png")
    Image.new("RGBA", (5, 6), (9, 9, 9, 0)).save(tmp_path / "train/bär/02.png")
    expected = PIXELS.copy()
    expected[0], expected[2] = PIXELS[0, ..., :1], 255
    assert_holds(image_track(tmp_path), expected)


def test_held_out_images_do_not_reach_the_scaling(tmp_path):
    dark = np.where(SPLIT[:, None, None, None] > 0, PIXELS // 9, PIXELS)
    x = image_track(write(tmp_path / "dark", pixels=dark)).data.train[0]
    assert torch.equal(x, image_track(write(tmp_path / "plain")).data.train[0])
    torch.testing.assert_close(x.mean((0, 2, 3)), torch.zeros(3))
    torch.testing.assert_close(x.std((0, 2, 3), correction=0), torch.ones(3))


@pytest.mark.parametrize(
    ("layout", "sizes"),
    [
        ({"place": "{label}/{i:02}.png"}, [27, 9, 9]),
        ({"splits": ("train", "train", "test")}, [29, 7, 9]),
        ({"splits": ("train", "val", "train")}, [31, 6, 8]),
    ],
)
def test_a_missing_split_is_cut_from_the_training_images(tmp_path, layout, sizes):
    track = image_track(write(tmp_path, **layout))
    assert [len(x) for x, _ in parts(track)] == sizes
    numbers = {image.transpose(2, 0, 1).tobytes(): i for i, image in enumerate(PIXELS)}
    found = [
        [numbers[image.round().astype(np.uint8).tobytes()] for image in unscaled(track, x)]
        for x, _ in parts(track)
    ]
    assert sorted(np.concatenate(found)) == list(range(45))
    for split, (own, (_, y)) in enumerate(zip(found, parts(track), strict=True)):
        assert y.tolist() == LABELS[own].tolist() and np.ptp(np.bincount(y)) <= 1
        if split and layout.get("splits", ["train"] * 3)[split] != "train":
            assert set(SPLIT[own]) == {split}


def test_classes_are_matched_by_name(tmp_path):
    shutil.rmtree(write(tmp_path) / "test/cat")
    (tmp_path / "test/bär").rename(tmp_path / "test" / unicodedata.normalize("NFD", "bär"))
    assert image_track(tmp_path).data.test[1].tolist() == [0, 0, 0, 2, 2, 2]
    (tmp_path / "test/dog").rename(tmp_path / "test/Dog")
    with pytest.raises(
        InputError, match=r"Dog/42.png is of the class 'Dog', which the training split does not"
    ):
        image_track(tmp_path)


def test_a_class_may_be_called_train(tmp_path, capsys):
    (write(tmp_path, "{label}/{i:02}.png") / "cat").rename(tmp_path / "train")
    assert image_track(tmp_path).data.info["labels"] == ["bär", "dog", "train"]
    assert "taken for a class" in capsys.readouterr().err
    (tmp_path / "train").rename(tmp_path / "test_tube")
    assert image_track(tmp_path).data.outputs == 3
    (tmp_path / "test_tube").rename(tmp_path / "test")
    with pytest.raises(InputError, match=r"'test' in .* stands among the classes"):
        image_track(tmp_path)


def test_what_is_left_out_or_repeated_gets_a_note(tmp_path, capsys):
    shutil.copy(write(tmp_path) / "train/cat/15.png", tmp_path / "test/cat/copy.png")
    shutil.copy(tmp_path / "train/cat/15.png", tmp_path / "test/unlabelled.png")
    (tmp_path / "train/dog/photo.heic").touch()
    (tmp_path / "train/dog/loop").symlink_to(tmp_path)
    assert len(image_track(tmp_path).data.test[0]) == 10
    notes = capsys.readouterr().err
    assert "unlabelled.png" in notes and "photo.heic" in notes
    assert "1 of the 30 training samples are left out" in notes and "15.png equals" in notes


def test_copies_of_an_image_share_their_split(tmp_path):
    write(write(tmp_path, "{label}/{i:02}.png"), "{label}/{i:02} (copy).bmp")
    track = image_track(tmp_path)
    assert [(len(x), len(x.unique(dim=0))) for x, _ in parts(track)] == [(54, 27), (18, 9), (18, 9)]
    assert track.data.test_groups.bincount().tolist() == [2] * 9


def test_folders_within_a_class_may_be_subjects(tmp_path):
    for i, image in enumerate(PIXELS):
        (folder := tmp_path / CLASSES[LABELS[i]] / f"patient{i // 3}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.dstack([np.full((6, 5), i // 3, np.uint8), image[..., 1:]])).save(
            folder / f"{i}.png"
        )
    with pytest.raises(InputError, match=r"folders within them, such as .*patient.*groups=False"):
        image_track(tmp_path)
    assert image_track(tmp_path, groups=False).data.test_groups is None
    track = image_track(tmp_path, groups=lambda path: path.parent.name)
    patients = [set(unscaled(track, x)[:, 0, 0, 0].round()) for x, _ in parts(track)]
    assert list(map(len, patients)) == [9, 3, 3] and len(set.union(*patients)) == 15
    assert track.data.test[1].bincount().tolist() == track.data.test_groups.bincount().tolist() == [3, 3, 3]


def test_a_class_of_unreadable_files_gets_a_note(tmp_path, capsys):
    (write(tmp_path, "{label}/{i:02}.png") / "README.txt").touch()
    (tmp_path / "emu").mkdir()
    (tmp_path / "emu/photo.heic").touch()
    assert image_track(tmp_path).data.outputs == 3
    assert "1 of the files are left out, as they are no images of a known" in capsys.readouterr().err


def test_mixed_sizes_are_named_and_can_be_scaled(tmp_path):
    ramp = np.tile(np.linspace(0, 255, 400).astype(np.uint8), (300, 1))
    Image.fromarray(ramp).save(write(tmp_path) / "test/dog/large.jpg")
    with pytest.raises(InputError, match=r"large.jpg is 1 × 300 × 400 .*12.png is 3 × 6 × 5: pass `size`"):
        image_track(tmp_path)
    track = image_track(tmp_path, size=(4, 10))
    scaled = unscaled(track, track.data.test[0][-1])
    np.testing.assert_allclose(scaled, np.broadcast_to(np.arange(0.5, 10) * 25.5, (3, 4, 10)), atol=3)


@pytest.mark.parametrize("kept", [0, 10, 70])
def test_a_damaged_image_is_named(tmp_path, kept):
    file = write(tmp_path) / "val/cat/25.png"
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(InputError, match=r"val/cat/25.png.*remove it"):
        image_track(tmp_path)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"place": "{i}.png"}, "one class at most"),
        ({"place": "{split}/{i}.png"}, "cannot tell the classes from the splits"),
        ({"splits": ("train", "val", "valid")}, "cannot tell"),
        ({"splits": ("first", "val", "test")}, "cannot tell"),
        ({"pixels": []}, "holds no images"),
    ],
)
def test_an_unclear_layout_is_refused(tmp_path, layout, message):
    with pytest.raises(InputError, match=message):
        image_track(write(tmp_path, **layout))


def test_bad_arguments_are_named(tmp_path):
    (tmp_path / "pets.zip").write_text("a web page")
    (tmp_path / "pets.tar.gz").touch()
    for name, message in (("pets", "No such file"), ("pets.zip", "damaged"), ("pets.tar.gz", "unpack")):
        with pytest.raises(InputError, match=message):
            image_track(tmp_path / name)
    with pytest.raises(InputError, match="size is a side"):
        image_track(tmp_path, size=0.5)


def test_too_many_pixels_are_refused_before_they_are_read(tmp_path, monkeypatch):
    (write(tmp_path) / "train/cat/15.png").write_text("never reached")
    monkeypatch.setattr(resources, "available_memory", lambda: 10**9)
    with pytest.raises(InputError, match=r"45 images of 3 × 1000 × 1000 would need about 1.1 GB .* 1.0 GB"):
        image_track(tmp_path, size=1000)


@pytest.mark.parametrize(
    ("names", "axes"),
    [
        (("x_{}", "y_{}"), (0, 1, 2, 3)),
        (("{}_images", "{}_labels"), (0, 3, 1, 2)),
        (("X_{}", "Y_{}"), (0, 3, 1, 2)),
    ],
)
def test_npz_files_in_either_order_of_axes(tmp_path, names, axes):
    arrays = {
        name.format(title): values[split == SPLIT]
        for split, title in enumerate(("train", "val", "test"))
        for name, values in zip(names, (PIXELS.transpose(axes), LABELS[:, None]), strict=True)
    }
    np.savez(tmp_path / "pets.npz", **arrays, label_names=np.array(CLASSES, object))
    assert_holds(image_track(tmp_path / "pets.npz"))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": PIXELS, "y": LABELS.astype(object)}, "cannot read"),
        ({"x": PIXELS, "y": LABELS[1:]}, "one label for each of the 45"),
        ({"x": PIXELS, "y": LABELS, "x_test": PIXELS}, "for its test split"),
        ({"x": PIXELS.reshape(45, -1), "y": LABELS}, r"\[45, 90\]"),
    ],
)
def test_bad_npz_files_are_named(tmp_path, arrays, message):
    np.savez(tmp_path / "pets.npz", **arrays)
    with pytest.raises(InputError, match=message):
        image_track(tmp_path / "pets.npz")


def test_an_npz_file_is_sized_by_its_headers(tmp_path, monkeypatch):
    np.savez_compressed(tmp_path / "blank.npz", x=np.zeros((100, 100, 100), np.uint8), y=np.arange(100) % 2)
    monkeypatch.setattr(resources, "available_memory", lambda: 10**6)
    with pytest.raises(InputError, match=r"the arrays of .* about 2.0 MB"):
        image_track(tmp_path / "blank.npz")


@pytest.mark.parametrize(("names", "coarse"), [(("data_batch_1", "test_batch"), 0), (("train", "test"), 1)])
def test_cifars_binary_files(tmp_path, names, coarse):
    planes = np.random.default_rng(0).integers(256, size=(45, 3072))
    records = np.hstack([np.full((45, coarse), 7), LABELS[:, None], planes]).astype(np.uint8)
    for name, own in zip(names, (SPLIT < 2, SPLIT == 2), strict=True):
        records[own].tofile(tmp_path / f"{name}.bin")
    track = image_track(tmp_path)
    x, y = track.data.test
    np.testing.assert_allclose(unscaled(track, x), planes[SPLIT == 2].reshape(-1, 3, 32, 32), atol=1e-3)
    assert y.tolist() == LABELS[SPLIT == 2].tolist()
    records.ravel()[:-1].tofile(tmp_path / f"{names[0]}.bin")
    with pytest.raises(InputError, match=f"{names[0]}.bin is cut short"):
        image_track(tmp_path)


def test_cifars_pickles_are_not_loaded(tmp_path):
    (tmp_path / "data_batch_1").write_bytes(pickle.dumps({}))
    with pytest.raises(InputError, match="get its binary version"):
        image_track(tmp_path)
