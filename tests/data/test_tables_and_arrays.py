"""CSV, npz and IDX files as people save them."""

from pathlib import Path

import numpy as np
import pytest
from helpers import digits, write_idx, write_pictures

from orchestrator import InputError
from orchestrator.data.dataset import load_dataset
from orchestrator.spec.data import DataSpec

NAMES = ["NA", "007", "7"]


def load(source, path, **options):
    return load_dataset(DataSpec(source=source, path=str(Path(path).resolve()), **options))


def contents(source, path, **options):
    decoded = load(source, path, **options).decoded
    return decoded.pool.images.tolist(), [decoded.classes[each] for each in decoded.pool.labels]


@pytest.fixture
def rows():
    return [
        [str(file), file.parent.name] for file in write_pictures(Path("my pictures"), 12, NAMES)
    ]


def write(text):
    Path("list.csv").write_bytes(text.encode())
    return "list.csv"


def lines(rows, separator=",", end="\n"):
    return "".join(separator.join(row) + end for row in rows)


@pytest.mark.parametrize(
    "form",
    [
        lambda rows: "path,label\n" + lines(rows),
        lambda rows: "\ufeffFile Name;CLASS\r\n" + lines(rows, ";", "\r\n"),
        lambda rows: (
            "sep=\t\nMy labels, final\t\n\t\nImage\tLabel\t\n" + lines(rows, "\t", "\t\n\n")
        ),
        lambda rows: "path, label\n" + lines(([p.replace("/", "\\"), n] for p, n in rows), " , "),
        lambda rows: "path|label\n" + lines(([f"C:\\Users\\me\\{p}", n] for p, n in rows), "|"),
        lambda rows: '"label","note","path"\n' + lines([f'"{n}"', '"a, b"', p] for p, n in rows),
    ],
)
def test_a_csv_of_paths_reads_the_same_however_it_was_saved(rows, form):
    images, labels = digits(12, 3)
    expected = images[..., None].tolist(), [NAMES[label] for label in labels]
    assert contents("csv", write(form(rows))) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("one,two\nthree,four\n", "names no pictures that are near it"),
        ("path\n7.png\n", "which column has the labels"),
        ("where,label\nhere,7\n", "which column has the paths"),
        ("path,label,class\n{rows}", "is it 'label' or 'class'"),
        ("path,label\n{rows},7\n", "list.csv:14: 'path' is empty"),
        ("path,label\n{rows}a.png,7,8\n", "list.csv:14: 3 values"),
        ("path,label\n{rows}gone.png,7\n", "gone.png: No such file"),
        ("path,label\n", "no rows"),
    ],
)
def test_a_csv_that_is_unclear_says_why(rows, text, message):
    with pytest.raises(InputError, match=message):
        load("csv", write(text.format(rows=lines(rows))))


def test_a_csv_in_another_encoding_says_how_to_save_it(rows):
    Path("list.csv").write_text("path,label\n" + lines(rows), "utf-16")
    with pytest.raises(InputError, match="save it as CSV UTF-8"):
        load("csv", "list.csv")


def test_a_csv_may_name_its_columns_splits_and_picture_folder(rows):
    splits = ["Train"] * 6 + ["val"] * 3 + ["TEST"] * 3
    body = lines([p.partition("/")[2], n, s] for (p, n), s in zip(rows, splits, strict=True))
    names = {"path_column": "scan", "label_column": "Finding", "picture_folder": "my pictures"}
    dataset = load("csv", write(f"scan,finding,split\n{body}"), **names)
    assert list(map(len, (dataset.train, dataset.validation, dataset.test))) == [6, 3, 3]


@pytest.mark.parametrize("seed", range(3))
def test_a_patient_is_in_one_split(seed):
    files = write_pictures(Path("scans"), 120, "abc")
    patients = np.random.default_rng(seed).integers(0, 25, 120)
    body = lines([str(f), f.parent.name, f"p{p}"] for f, p in zip(files, patients, strict=True))
    dataset = load("csv", write(f"path,label,Patient ID\n{body}"), split_seed=seed)
    sets = [set(patients[each.rows]) for each in (dataset.train, dataset.validation, dataset.test)]
    assert sum(map(len, sets)) == len(set(patients))
    assert 6 <= len(dataset.test) <= 24


@pytest.mark.parametrize(("separator", "scale"), [(",", 1), (";", 255)])
def test_a_csv_of_pixels_reads_as_kaggles_mnist_does(separator, scale):
    images, labels = digits(600)
    header = ["id", "label", *(f"pixel{index}" for index in range(784))]
    values = (images.reshape(600, -1) / scale).round(5)
    body = [
        [str(n), str(labels[n]), *(f"{v:g}".replace(".", ",") for v in values[n])]
        for n in range(600)
    ]
    expected = images[..., None].tolist(), list(map(str, labels))
    assert contents("csv", write(lines([header, *body], separator))) == expected


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: {"x": x, "y": y},
        lambda x, y: {"X_train": x / 255, "Y_train": np.eye(10)[y]},
        lambda x, y: {"train_images": x[:, None].astype(np.float32), "train_labels": y[:, None]},
        lambda x, y: {"images": x[..., None].astype(np.int64), "labels": y.astype(str)},
        lambda x, y: {"arr_0": (x.reshape(20, -1) / 255).astype(np.float16), "arr_1": y * 1.0},
    ],
)
def test_arrays_read_the_same_however_they_were_stored(form):
    images, labels = digits(20)
    np.savez("data.npz", **form(images, labels))
    assert contents("npz", "data.npz") == (images[..., None].tolist(), list(map(str, labels)))


def test_medmnists_splits_and_colours_are_kept():
    images = np.random.default_rng(0).integers(0, 256, (3, 6, 3, 8, 9), np.uint8)
    arrays = {"class_names": np.array(["well", "ill"])}
    for split, each in zip(("train", "val", "test"), images, strict=True):
        arrays |= {f"{split}_images": each, f"{split}_labels": np.arange(6) % 2}
    np.savez_compressed("data.npz", **arrays)
    dataset = load("npz", "data.npz")
    assert dataset.decoded.classes == ["well", "ill"]
    assert np.array_equal(
        dataset.test.pool.images[dataset.test.rows], images[2].transpose(0, 2, 3, 1)
    )


@pytest.mark.parametrize(
    ("form", "message"),
    [
        (lambda x, y: {"x": x / 127.5 - 1, "y": y}, r"from -1 to 1.*data.pixel_range: \[-1, 1\]"),
        (lambda x, y: {"x": x / 100, "y": y}, "neither 0 to 1 nor clearly 0 to 255"),
        (lambda x, y: {"x": x.astype(np.uint16) * 16, "y": y}, "from 0 to 4080"),
        (lambda x, y: {"x": np.where(x, x, np.nan), "y": y}, "NaN"),
        (lambda x, y: {"x": np.zeros((20, 3, 9, 3)), "y": y}, "second or its last axis"),
        (lambda x, y: {"x": x, "y": np.ones((20, 10))}, "nothing to learn"),
        (lambda x, y: {"x": x, "y": y / 2}, "look like measurements"),
        (lambda x, y: {"x": x, "y": y[1:]}, "20 train images, but 19 labels"),
        (lambda x, y: {"x": x, "y": y.astype(object)}, "holds Python objects"),
        (lambda x, y: {"a": x, "b": y}, "has the arrays a, b, but needs"),
    ],
)
def test_arrays_that_are_unclear_are_refused(form, message):
    np.savez("data.npz", **form(*digits(20)))
    with pytest.raises(InputError, match=message):
        load("npz", "data.npz")


def test_a_stated_range_settles_it():
    images, labels = digits(20)
    np.savez("data.npz", x=images / 127.5 - 1, y=labels)
    assert contents("npz", "data.npz", pixel_range=[-1, 1])[0] == images[..., None].tolist()


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx_files_are_found_and_a_second_source_may_be_the_test_set(suffix):
    images, labels = digits(30)
    for stem, rows in (("mine-train", slice(20)), ("mine-test", slice(20, 30))):
        write_idx(Path("idx", f"{stem}-images-idx3-ubyte{suffix}"), images[rows])
        write_idx(Path("idx", f"{stem}-labels-idx1-ubyte{suffix}"), labels[rows])
    files = [
        str(Path(f"idx/mine-{split}-images-idx3-ubyte{suffix}").resolve())
        for split in ("train", "test")
    ]
    for dataset in (load("idx", "idx"), load("idx", files[0], test_path=files[1])):
        assert np.array_equal(dataset.test.pool.images[dataset.test.rows, ..., 0], images[20:])


def test_an_open_quote_loses_no_rows(rows):
    rows[5].append('"blurry')
    with pytest.raises(InputError, match="is a quote left open"):
        load("csv", write("path,label,note\n" + lines(rows)))


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_long_flat_rows_of_colour_unfold_rightly_in_either_order(axes):
    images = (digits(4, 2)[0].repeat(4, 1).repeat(4, 2)[..., None] * [1, 0.5, 0]).astype(np.uint8)
    header = ["label", *(f"pixel{index}" for index in range(images[0].size))]
    body = [[str(n % 2), *map(str, row.ravel())] for n, row in enumerate(images.transpose(axes))]
    assert contents("csv", write(lines([header, *body])))[0] == images.tolist()


def test_a_test_csv_is_not_given_the_training_pictures_of_the_same_names():
    for split, first in (("train", 0), ("test", 12)):
        Path(split).mkdir()
        files = write_pictures(Path("all"), 12, "ab", first)
        named = [
            [file.rename(f"{split}/{n}.png").name, file.parent.name] for n, file in enumerate(files)
        ]
        Path(f"{split}.csv").write_text("path,label\n" + lines(named))
    dataset = load(
        "csv", "train.csv", picture_folder="train", test_path=str(Path("test.csv").resolve())
    )
    assert np.array_equal(
        dataset.test.pool.images[dataset.test.rows, ..., 0], digits(24, 2)[0][12:]
    )


def test_a_few_large_groups_still_give_each_split_every_class():
    files = write_pictures(Path("scans"), 30, "ab")
    body = lines([str(f), f.parent.name, f"{f.parent.name}{n % 3}"] for n, f in enumerate(files))
    dataset = load("csv", write(f"path,label,patient\n{body}"))
    for split in (dataset.train, dataset.validation, dataset.test):
        assert np.bincount(split.pool.labels[split.rows]).tolist() == [5, 5]


def test_arrays_that_are_left_out_are_named():
    images, labels = digits(40)
    np.savez("unnamed.npz", images[:30], labels[:30], images[30:], labels[30:])
    assert load("npz", "unnamed.npz").decoded.audit.notes[0].endswith(": arr_2, arr_3.")
