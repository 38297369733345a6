"""Pictures as people save them, in folders as people arrange them."""

import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
from helpers import cli, digits, tiny, tiny_file, write_pictures
from PIL import Image

from orchestrator import InputError, check, clear_cache, list_cache, submit
from orchestrator.data.dataset import load_dataset
from orchestrator.data.pictures import read_picture
from orchestrator.spec.loading import load_spec

PHOTOS = Path("my photos")


def folder_spec(**data):
    return tiny({"data": {"source": "folder", "path": str(PHOTOS), **data}})


def loaded(**data):
    return load_dataset(load_spec(folder_spec(**data))[0].data)


def names_in(dataset, split):
    names = dataset.decoded.names()
    return {names[row] for row in getattr(dataset, split).rows}


def write_every_form(folder):
    """One picture of dark ink on white, saved in eleven ways."""
    folder.mkdir(parents=True)
    grey = 255 - digits(10)[0][7]
    picture, deep = Image.fromarray(grey), Image.fromarray(grey.astype(np.uint16) * 257)
    ink = np.zeros((28, 28, 4), np.uint8)
    ink[..., 3] = 255 - grey
    turned = Image.Exif()
    turned[0x0112] = 6
    picture.save(folder / "grey.png")
    picture.save(folder / "named-wrongly.jpg", "PNG")
    picture.convert("RGB").save(folder / "rgb.PNG")
    picture.convert("RGB").save(folder / "bitmap.bmp")
    picture.convert("RGB").save(folder / "lossless.webp", lossless=True)
    picture.convert("P").save(folder / "palette.gif")
    picture.convert("CMYK").save(folder / "cmyk.jpg", quality=98)
    picture.rotate(90).save(folder / "phone.JPEG", quality=98, exif=turned)
    deep.save(folder / "16 bits.png")
    deep.save(folder / "16 bits.tiff")
    Image.fromarray(ink).save(folder / "transparent.png")
    return grey


@pytest.mark.parametrize("channels", [1, 3])
def test_every_way_of_saving_a_picture_gives_the_same_pixels_and_answer(channels):
    write_pictures(PHOTOS, 40, "ab")
    grey = write_every_form(PHOTOS / "b" / "forms")
    decoded = loaded(channels=channels).decoded
    rows = [row for row, name in enumerate(decoded.names()) if "forms" in name]
    assert len(rows) == 11
    assert np.abs(decoded.pool.images[rows].astype(int) - grey[..., None]).max() <= 6
    answers = submit(folder_spec(channels=channels)).predict(PHOTOS / "b" / "forms")
    assert np.ptp([each.confidence for each in answers]) < 0.01
    assert (len(answers), len({each.label for each in answers})) == (11, 1)


def test_white_ink_on_nothing_is_not_lost():
    ink = np.full((28, 28, 4), 255, np.uint8)
    ink[..., 3] = grey = digits(10)[0][3]
    Image.fromarray(ink).save("ink.png")
    assert (
        np.abs(read_picture("ink.png", (1, 28, 28), "stretch")[..., 0] - grey.astype(int)).max()
        <= 1
    )


@pytest.mark.parametrize(
    ("sizes", "data", "shape"),
    [
        ([(40, 30)], {}, (3, 30, 40)),
        ([(1600, 400)], {}, (3, 112, 448)),
        ([(40, 40), (50, 50), (90, 40)], {}, (3, 50, 50)),
        ([(640, 480), (480, 640)], {}, (3, 224, 224)),
        ([(640, 480)], {"size": [20, 10], "channels": 1, "resize": "pad"}, (1, 20, 10)),
    ],
)
def test_the_size_is_worked_out_unless_given(sizes, data, shape):
    for index in range(12):
        (folder := PHOTOS / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", sizes[index % len(sizes)], (20 * index, 9, 9)).save(
            folder / f"{index}.jpg"
        )
    assert check(folder_spec(**data)).data.shape == shape


@pytest.mark.parametrize(
    "splits",
    [
        ("train", "val", "test"),
        ("Training", "Validation", "Testing"),
        ("seg_train/seg_train", "valid", "test_set"),
    ],
)
@pytest.mark.parametrize("wrapper", ["", "archive"])
def test_splits_are_kept_and_classes_matched_by_name(splits, wrapper):
    for index, split in enumerate(splits):
        write_pictures(PHOTOS / wrapper / split, 12, "abc", first=12 * index)
    shutil.rmtree(PHOTOS / wrapper / splits[1] / "a")
    data = check(folder_spec()).data
    assert data.classes == ["a", "b", "c"]
    assert data.class_counts == {"train": [4, 4, 4], "validation": [0, 4, 4], "test": [4, 4, 4]}


def test_a_class_may_be_called_train_and_numbers_sort_as_numbers():
    write_pictures(PHOTOS, 40, ["train", "10", "test", "9"])
    with pytest.raises(InputError, match="test/ may be no class"):
        check(folder_spec())
    assert check(folder_spec(layout="CLASS")).data.classes == ["9", "10", "test", "train"]


def test_an_accent_is_one_class_however_it_is_stored():
    write_pictures(PHOTOS / "train", 20, ["z\u00e9ro", "un"])
    write_pictures(PHOTOS / "test", 4, ["ze\u0301ro", "un"], first=20)
    assert check(folder_spec()).data.class_counts["test"] == [2, 2]


def test_clutter_is_left_out_and_the_folder_is_left_alone():
    (first, *_) = write_pictures(PHOTOS, 24, ["[red]one", "=7 <b>", "zéro"])
    for name in (
        ".DS_Store",
        "zéro/Thumbs.db",
        "notes.txt",
        "__MACOSX/zéro/._1.png",
        "zéro/._1.png",
    ):
        (PHOTOS / name).parent.mkdir(parents=True, exist_ok=True)
        (PHOTOS / name).write_text("x")
    (PHOTOS / ".ipynb_checkpoints").mkdir()
    shutil.copy(first, PHOTOS / ".ipynb_checkpoints")
    (PHOTOS / "zéro" / "loop").symlink_to("..")
    before = sorted(PHOTOS.rglob("*"))
    data = check(folder_spec()).data
    assert (len(data.classes), sum(map(data.count, data.class_counts))) == (3, 24)
    assert data.audit.notes == ["Left out, as not named as pictures: notes.txt."]
    assert sorted(PHOTOS.rglob("*")) == before


def test_unreadable_pictures_are_all_named_or_else_skipped():
    write_pictures(PHOTOS, 30, "abc")
    Image.effect_noise((64, 64), 50).save(half := PHOTOS / "a" / "half.jpg")
    half.write_bytes(half.read_bytes()[:1200])
    (PHOTOS / "c" / "empty.png").touch()
    (PHOTOS / "c" / "camera.DNG").write_text("raw")
    Image.new("1", (20_000, 20_000)).save(PHOTOS / "b" / "huge.png")
    done = cli("submit", tiny_file(folder_spec()), "--out", "run")
    assert (done.returncode, Path("run").exists()) == (2, False)
    for line in (
        "a/half.jpg: image file is truncated",
        "c/empty.png: the file is empty",
        "convert it",
        "250,000,000",
    ):
        assert line in done.stderr
    data = check(folder_spec(skip_unreadable=True)).data
    assert (data.audit.skipped.count, sum(map(data.count, data.class_counts))) == (4, 30)


def test_a_picture_in_two_splits_is_reported_and_not_trained_on():
    (first, *_) = write_pictures(PHOTOS / "train", 30, "ab")
    write_pictures(PHOTOS / "test", 4, "ab", first=30)
    Image.open(first).convert("RGB").save(PHOTOS / "test" / "b" / "copy.bmp")
    dataset, shown = loaded(), cli("check", tiny_file(folder_spec())).stdout
    assert "in more than one split" in shown
    assert shown.count("test/b/copy.bmp = train/a/0.png") == 2  # It has two labels too.
    assert "train/a/0.png" not in names_in(dataset, "train") | names_in(dataset, "validation")


@pytest.mark.parametrize("seed", range(3))
def test_copies_never_straddle_a_split_that_we_make(seed):
    for file in write_pictures(PHOTOS, 60, "abc"):
        shutil.copy(file, file.with_stem(f"{file.stem} copy"))
    dataset = loaded(split_seed=seed, validation=0.3)
    for split in ("train", "validation", "test"):
        originals = {name.replace(" copy", "") for name in names_in(dataset, split)}
        assert 2 * len(originals) == len(getattr(dataset, split)) > 0
    assert np.ptp(np.bincount(dataset.validation.pool.labels[dataset.validation.rows])) <= 2


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"train": "abc", "val": "abd"}, "validation split has classes that training lacks: 'd'"),
        ({"": ["bus", "car"], "train": ["steam", "diesel"]}, "training split, or a class beside"),
        ({"": "a"}, "only the class 'a'"),
        ({"": ["train", "test"]}, "no training split with class folders"),
        ({"": ["."]}, "has no class folders"),
        ({}, "holds no pictures"),
    ],
)
def test_a_folder_that_cannot_be_learned_from_is_refused(layout, message):
    PHOTOS.mkdir()
    for split, names in layout.items():
        write_pictures(PHOTOS / split, 12, names)
    with pytest.raises(InputError, match=message):
        check(folder_spec())


@pytest.mark.parametrize("side", [8, 200])
def test_pillows_settings_are_left_as_the_user_had_them(side, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    for index in range(70):
        (folder := PHOTOS / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        noise = np.random.default_rng(index).integers(0, 256, (side, side), np.uint8)
        Image.fromarray(noise).save(folder / f"{index}.png")
    filters = list(warnings.filters)
    assert len(loaded().decoded.names()) == 70
    assert (Image.MAX_IMAGE_PIXELS, warnings.filters) == (10, filters)


def test_two_pictures_are_too_few():
    write_pictures(PHOTOS, 2, "ab")
    with pytest.raises(InputError, match="leaves none of the 1 images to train on"):
        check(folder_spec())


def test_the_cache_notices_a_changed_picture_and_can_be_listed_and_cleared(empty_cache):
    (first, *_) = write_pictures(PHOTOS, 20, "ab")
    before = check(folder_spec()).data
    assert check(folder_spec(validation=0.4)).data.cache_key == before.cache_key
    Image.new("L", (28, 28), 9).save(first)
    assert check(folder_spec()).data.digest != before.digest
    assert [each.images for each in list_cache()] == [20, 20, 70_000]
    (empty_cache / "someone's").mkdir()
    (theirs := empty_cache / "someone's" / "file").touch()
    clear_cache()
    assert (list_cache(), theirs.exists()) == ([], True)


def test_twelve_bits_in_sixteen_are_not_taken_for_black():
    for file in write_pictures(PHOTOS, 20, "ab"):
        Image.fromarray(np.array(Image.open(file)).astype(np.uint16) * 16).save(file)
    with pytest.raises(InputError, match=r"data.bits: .*nearly black.*such as 12"):
        loaded()
    assert loaded(bits=12).decoded.pool.images.max() == 254


def test_a_stray_picture_beside_an_unpacked_archive_is_noted():
    (first, *_) = write_pictures(PHOTOS / "archive" / "train", 20, "ab")
    shutil.copy(first, PHOTOS / "preview.png")
    assert loaded().decoded.audit.notes == ["Left out, as in no class folder: preview.png."]


def test_a_class_called_train_with_folders_inside_is_not_taken_for_a_split():
    for index, name in enumerate(("bus", "car", "train")):
        write_pictures(PHOTOS / name, 4, ["monday", "tuesday"], first=4 * index)
    with pytest.raises(InputError, match="is 'train' the training split, or a class"):
        loaded()
