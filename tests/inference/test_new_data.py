"""`predict` and `evaluate` read new images as the training data was read, and score only those."""

import json
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from helpers import cli, digits, tiny, write_pictures
from painted import RGB, TWO, blotches, dataset_at, paint, run_on, save, swatch, write_table
from PIL import Image

from orchestrator import InputError, UnreadableError, submit
from orchestrator.data.run_images import dataset_of
from orchestrator.runs.folder import RunFolder


def confidences(run, inputs, **options):
    return [each.confidence for each in run.predict(inputs, **options)]


def colours(count=48):
    labels = np.arange(count) % 3
    return np.stack([swatch(list(RGB)[label], n) for n, label in enumerate(labels)]), labels


def test_evaluate_leaves_out_what_the_run_has_seen_also_once_its_data_is_gone(empty_cache):
    for index in range(40):
        save(f"data/{TWO[index % 2]}/{index}.png", picture := blotches(index))
        smaller = picture.resize((36, 36))
        save(
            f"grown/{TWO[index % 2]}/renamed{index}.{'jpg' if index % 3 else 'png'}",
            smaller if index % 3 else picture,
        )
    save("grown/red/new.png", blotches(99))
    run = run_on()
    shutil.rmtree("data"), shutil.rmtree(empty_cache)
    scores = run.evaluate("grown")
    assert (scores.count, scores.left_out) == (5, 36)
    assert "36 images" in cli("evaluate", run.path, "grown").stdout


def test_data_that_was_all_seen_is_refused():
    paint("data/train/{}"), paint("data/test/{}")
    with pytest.raises(InputError, match="trained or validated on all 12 images"):
        run_on().evaluate("data/train")


def test_a_run_on_built_in_data_knows_its_images_as_files():
    run = submit(tiny({"data.limit": 3000, "train.epochs": 1}))
    dataset = dataset_of(RunFolder(run.path))
    for split in (dataset.train, dataset.test):
        for row in split.rows[:30]:
            save(f"files/{split.pool.labels[row]}/{row}.jpg", split.pool.images[row, ..., 0])
    scores = run.evaluate("files")
    assert (scores.count, scores.left_out) == (30, 30)


def test_numbers_stand_for_classes_only_where_their_order_is_known():
    names = {"Red": "red", "blue": "blue", "green": "green"}
    for name, colour in names.items():
        paint(f"data/{name}", 8, [colour])
    files = paint("new", 3, names.values())
    write_table(
        "new.csv", "path,label", [(f, list(names.values()).index(c)) for f, c in files.items()]
    )
    run = run_on()
    with pytest.raises(InputError, match=r'data.class_names=\["Red", "blue", "green"\]'):
        run.evaluate("new.csv")
    assert run.evaluate("new.csv", overrides={"data.class_names": list(names)}).accuracy == 1

    images, labels = colours()
    np.savez("named.npz", x=images[:39], y=labels[:39], class_names=list(RGB))
    np.savez("numbered.npz", x=images[39:], y=labels[39:])
    assert run_on("named.npz").evaluate("numbered.npz").accuracy == 1


def test_a_stated_layout_is_reused():
    for root in ("data", "new"):
        paint(root + "/{}/2023"), paint(root + "/{}/2024")
    scores = run_on(layout="CLASS").evaluate("new")
    assert (scores.accuracy, scores.count) == (1, 24)


def test_dark_digits_on_white_are_marked_as_unfamiliar():
    run = submit(tiny())
    for file in write_pictures(Path("light"), 20):
        save(Path("dark", *file.parts[1:]), 255 - np.array(Image.open(file)))
    answers = json.loads(cli("predict", run.path, "dark", "light", "--json").stdout)
    marks = [each["unfamiliar"] for each in answers]
    assert (all(marks[:20]), sum(marks[20:]) <= 2) == (True, True)
    assert cli("predict", run.path, "dark").stdout.count("unfamiliar") >= 20
    assert "20 of the 20 images are unlike" in cli("predict", run.path, "dark", "--csv").stderr
    assert np.mean([each.unfamiliar for each in run.predict(digits(5000)[0])]) < 0.1
    assert run.evaluate("dark").unfamiliar == 20


@pytest.mark.parametrize(
    ("train", "test"),
    [(lambda x: x, lambda x: np.float32(x / 255)), (lambda x: x / 255, lambda x: x * 1.0)],
)
def test_each_split_is_read_in_its_own_range(train, test):
    images, labels = colours()
    arrays = {"x_train": train(images[:36]), "x_test": test(images[36:])}
    np.savez("data.npz", **arrays, y_train=labels[:36], y_test=labels[36:])
    assert np.array_equal(dataset_at("data.npz").decoded.pool.images, images)


@pytest.mark.parametrize("keys", [("x_train", "x_test"), ("x",)])
def test_floats_in_two_ranges_are_refused(keys):
    images, labels = colours()
    mixed = np.concatenate([images[:24], images[24:] / 255])
    arrays = dict(zip(keys, np.split(mixed, len(keys)), strict=True))
    arrays |= dict(
        zip((k.replace("x", "y") for k in keys), np.split(labels, len(keys)), strict=True)
    )
    np.savez("data.npz", **arrays)
    with pytest.raises(InputError, match="alike"):
        dataset_at("data.npz")


@pytest.mark.parametrize("trained", ["pictures", "uint8", "bytes as floats", "fractions"])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_an_answer_never_depends_on_the_other_images(trained, dtype):
    images, labels = colours()
    paint("data/{}", 8, RGB)
    stored = {"bytes as floats": images * 1.0, "fractions": images / 255}.get(trained, images)
    np.savez("data.npz", x=stored, y=labels)
    run = run_on("data" if trained == "pictures" else "data.npz")
    batch = np.stack([images[0] > 128, images[1]]).astype(dtype)
    alone = [confidence for image in batch for confidence in confidences(run, image[None])]
    if dtype == np.float32 and trained != "bytes as floats":
        with pytest.raises(InputError, match="some of its images go only up to 1"):
            run.predict(batch)
    else:
        assert confidences(run, batch) == pytest.approx(alone)


def test_flat_rows_unfold_as_the_training_rows_did():
    images, labels = colours()
    np.savez("data.npz", x=images.transpose(0, 3, 1, 2).reshape(48, -1), y=labels)
    run = run_on("data.npz")
    # These would be smoother if they were taken as interleaved.
    stripes = np.tile(np.uint8([250, 0, 0]), (2, 64))
    expected = confidences(run, stripes.reshape(2, 3, 8, 8))
    assert confidences(run, stripes) == pytest.approx(expected)


def test_pixel_columns_are_matched_by_name():
    def write(path, names, seed):
        rng, rows = np.random.default_rng(seed), []
        for index in range(150):
            values = rng.integers(0, 60, 16)
            values[2 + index % 3 * 4] = 250
            rows.append([index % 3, *(values[int(name[5:])] for name in names)])
        write_table(path, ",".join(["label", *names]), rows)

    names = [f"pixel{index}" for index in range(16)]
    write("train.csv", names, 0), write("new.csv", names, 1), write("sorted.csv", sorted(names), 1)
    run = run_on("train.csv")
    assert run.evaluate("sorted.csv") == run.evaluate("new.csv")
    assert run.evaluate("sorted.csv").accuracy == 1


def write_greys(folder, count, scale=1):
    rng = np.random.default_rng(count)
    for name, level in (("dim", 70), ("bright", 200)):
        for index in range(count):
            values = rng.normal(level, 9, (8, 8)) * scale
            save(f"{folder}/{name}/{index}.png", values.astype("u1" if scale == 1 else "u2"))


def test_twelve_bits_are_never_read_as_black():
    write_greys("data", 12), write_greys("new", 1, scale=16), write_greys("full", 2, scale=257)
    run = run_on()
    with pytest.raises(UnreadableError, match=r"data\.bits=12"):
        run.predict("new")
    assert [x.label for x in run.predict("new", overrides={"data.bits": 12})] == ["bright", "dim"]
    assert run.evaluate("full").accuracy == 1
    Path("new/dim/0.png").rename("data/dim/deep.png")
    with pytest.raises(InputError, match=r"data.bits: .*such as 12"):
        dataset_at()
    write_greys("deep", 12, scale=16)
    assert run_on("deep", bits=12).predict("new")[0].label == "bright"


def test_twelve_bits_are_unfamiliar_to_a_model_of_sixteen():
    write_greys("data", 12, scale=257), write_greys("new", 1, 16), write_greys("full", 2, 257)
    marks = [each.unfamiliar for each in run_on().predict(["new", "full"])]
    assert marks == [True] * 2 + [False] * 4


def test_twelve_bits_of_colour_are_refused():
    def chunk(kind, content):
        checksum = struct.pack(">I", zlib.crc32(kind + content))
        return struct.pack(">I", len(content)) + kind + content + checksum

    paint("data/{}")
    rows = b"".join(
        b"\0" + row.tobytes() for row in (swatch("red", 0) * np.uint16(16)).astype(">u2")
    )
    parts = (
        chunk(b"IHDR", struct.pack(">2I5B", 8, 8, 16, 2, 0, 0, 0)),
        chunk(b"IDAT", zlib.compress(rows)),
    )
    Path("deep.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(parts) + chunk(b"IEND", b""))
    with pytest.raises(UnreadableError, match="it has 16 bits"):
        run_on().predict("deep.png")


@pytest.mark.parametrize("form", ["npz", "tif", "png"])
def test_a_fourth_band_is_not_taken_for_transparency(form):
    images, labels = colours(12)
    infrared = np.random.default_rng(0).integers(50, 90, (12, 8, 8, 1), np.uint8)
    np.savez("data.npz", x=(bands := np.concatenate([images, infrared], axis=3)), y=labels)
    for index, image in enumerate(bands if form != "npz" else ()):
        save(f"data/{labels[index]}/{index:02}.{form}", image)
    path = "data.npz" if form == "npz" else "data"
    assert dataset_at(path).decoded.pool.images.mean() == bands.mean()
    with pytest.raises(InputError, match="fourth_channel=drop"):
        dataset_at(path, channels=3)
    assert dataset_at(path, fourth_channel="drop").decoded.pool.images.mean() == images.mean()
    assert run_on(path, fourth_channel="drop").predict(bands)[0].confidence > 0


def test_real_transparency_in_an_array_needs_no_setting():
    images, labels = colours(12)
    alpha = np.full((12, 8, 8, 1), 255, np.uint8)
    alpha[:, :2] = 0
    np.savez("data.npz", x=np.concatenate([images, alpha], axis=3), y=labels)
    decoded = dataset_at("data.npz").decoded.pool.images
    assert (decoded[:, :2].min(), np.array_equal(decoded[:, 2:], images[:, 2:])) == (255, True)


@pytest.mark.parametrize(("resize", "channels"), [("stretch", 1), ("crop", 3), ("pad", 3)])
def test_an_export_says_how_to_get_the_pixels_that_predict_uses(resize, channels):
    for index in range(20):
        save(f"data/{TWO[index % 2]}/{index}.jpg", blotches(index).resize((96, 64)))
    run, files = (
        run_on(size=8, resize=resize, channels=channels),
        sorted(Path("data/red").iterdir()),
    )
    session = onnxruntime.InferenceSession(run.export())
    exec(session.get_modelmeta().custom_metadata_map["preprocessing"], code := {})
    (answers,) = session.run(None, {"images": np.stack(list(map(code["preprocess"], files)))})
    assert answers.max(axis=1) == pytest.approx(confidences(run, files), abs=1e-5)


def test_labels_that_contradict_the_training_labels_are_refused():
    files = paint("data/{}", 20)
    write_table("swapped.csv", "path,label", [(file, TWO[c == "red"]) for file, c in files.items()])
    run = run_on()
    with pytest.raises(InputError, match="gives 36 images other labels"):
        run.evaluate("swapped.csv")
    with pytest.raises(InputError, match="expected a path"):
        run.predict([1, 2])
