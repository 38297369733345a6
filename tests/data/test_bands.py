"""Images with two, four or more bands, in arrays and in TIFFs."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from helpers import tiny
from PIL import Image

from orchestrator import InputError, check, submit
from orchestrator.data.dataset import load_dataset
from orchestrator.data.duplicates import find_copies, identify
from orchestrator.spec.data import DataSpec

LABELS = np.arange(40) // 20
BANDS = {"photometric": "minisblack"}
WAYS_TO_SAVE = {
    "interleaved": lambda image: (image, BANDS | {"planarconfig": "contig"}),
    "planar": lambda image: (np.moveaxis(image, 2, 0), BANDS | {"planarconfig": "separate"}),
    "deflated": lambda image: (image, BANDS | {"planarconfig": "contig", "compression": "zlib"}),
    "imagej": lambda image: (np.moveaxis(image, 2, 0), {"imagej": True}),
    "no options": lambda image: (image, {}),
}


def images(bands, size=(32, 36)):
    """The class shows only in the last band."""
    values = np.random.default_rng(0).integers(20, 100, (40, *size, bands), np.uint8)
    values[LABELS == 1, ..., -1] += 120
    return values


def reflectances():
    """Thirteen bands, of which the one with the class is a hundred times as dark as the others."""
    values = images(13).astype(np.uint16) * 40
    values[..., -1] //= 400
    return values


def write_tiffs(values, way="interleaved", **more):
    for index, image in enumerate(values):
        Path(f"data/{LABELS[index]}").mkdir(parents=True, exist_ok=True)
        stored, options = WAYS_TO_SAVE[way](image)
        tifffile.imwrite(f"data/{LABELS[index]}/{index:02}.tif", stored, **options | more)


def source(**data):
    is_folder = Path("data").exists()
    path = {"source": "folder", "path": "data"} if is_folder else {"source": "npz", "path": "x.npz"}
    return path | data


def decoded(**data):
    return load_dataset(DataSpec(**source(**data))).decoded


def run_on(**data):
    model = {"layers": [{"avg_pool": 4}, {"dense": "classes"}]}
    return submit(tiny({"data": source(**data), "model": model, "train.epochs": 25}))


@pytest.mark.parametrize("bands", [2, 4, 5, 13, 200])
@pytest.mark.parametrize("axis", [1, 3])
def test_an_array_keeps_every_band(bands, axis):
    np.savez("x.npz", x=np.moveaxis(values := images(bands, (8, 8)), 3, axis), y=LABELS)
    assert np.array_equal(decoded().pool.images, values)


def test_an_ambiguous_axis_is_refused_with_the_setting_for_each():
    np.savez("x.npz", x=(values := images(5, (6, 7))), y=LABELS)
    with pytest.raises(InputError, match=r"(?s)data.channels=6 .*data.channels=5 "):
        decoded()
    assert np.array_equal(decoded(channels=5).pool.images, values)
    assert len(run_on(channels=5).predict(values[:3])) == 3
    np.savez("x.npz", x=images(8, (8, 8)), y=LABELS)
    with pytest.raises(InputError, match="nothing tells which"):
        decoded()


@pytest.mark.parametrize("bands", [2, 4, 13])
@pytest.mark.parametrize("way", WAYS_TO_SAVE)
def test_a_tiff_keeps_every_band(bands, way):
    write_tiffs(values := images(bands), way)
    assert np.array_equal(decoded().pool.images, values)


@pytest.mark.parametrize("extra", ["unspecified", "unassalpha"])
def test_infrared_beside_rgb_is_kept_or_dropped(extra):
    write_tiffs(values := images(4), photometric="rgb", extrasamples=[extra])
    assert np.array_equal((kept := decoded()).pool.images, values)
    assert kept.reading.fourth_channel == "band"
    assert np.array_equal(decoded(fourth_channel="drop").pool.images, values[..., :3])


@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
def test_real_transparency_in_a_tiff_is_no_band(compression):
    write_tiffs(values := images(4))
    values[:, :16, :, 3], values[:, 16:, :, 3] = 0, 255
    for file, image in zip(sorted(Path("data").glob("*/*")), values, strict=True):
        Image.fromarray(image).save(file, compression=compression)
    assert (decoded().pool.images[:, :16] == np.full(3, 255)).all()
    assert np.array_equal(decoded(fourth_channel="band").pool.images, values)


def test_pages_are_bands_only_if_that_is_stated():
    write_tiffs(values := images(5), "planar", planarconfig=None)
    assert np.array_equal((first := decoded()).pool.images, values[..., :1])
    assert "data.channels: 5" in first.audit.notes[0]
    assert np.array_equal(decoded(channels=5).pool.images, values)


@pytest.mark.parametrize("dtype", ["uint16", "int16", "float32"])
@pytest.mark.parametrize("form", ["npz", "tif"])
def test_each_band_gets_its_own_range(form, dtype):
    values = reflectances().astype(dtype)
    write_tiffs(values) if form == "tif" else np.savez("x.npz", x=values, y=LABELS)
    found = decoded()
    assert found.reading.band_ranges == [(800, 3960)] * 12 + [(2, 21)]
    assert found.pool.images[..., -1] == pytest.approx((values[..., -1] - 2) / 19 * 255, abs=0.51)


@pytest.mark.parametrize("stated", [{"bits": 14}, {"pixel_range": [0, 16383]}])
def test_a_stated_range_holds_for_all_bands(stated):
    write_tiffs(values := reflectances())
    assert np.abs(decoded(**stated).pool.images - values / 16383 * 255).max() < 0.51


def test_pixels_without_data_are_black_and_do_not_widen_the_range():
    values = reflectances().astype(np.float32)
    values[:, 0], values[:, 1] = -9999, np.nan
    write_tiffs(values, extratags=[(42113, "s", 0, "-9999")])
    found = decoded()
    assert (found.reading.band_ranges[0], found.pool.images[:, :2].max()) == ((800, 3960), 0)


def test_mixed_band_counts_are_refused_or_else_skipped():
    write_tiffs(images(13))
    write_tiffs(images(5)[:2])
    Image.new("RGB", (36, 32)).save("data/1/photo.png")
    with pytest.raises(InputError, match=r"38 with 13 bands.*2 with 5 bands, such as 0/00.tif"):
        decoded()
    assert decoded(skip_unreadable=True).audit.skipped.count == 3


@pytest.mark.parametrize("way", WAYS_TO_SAVE)
def test_a_cut_tiff_is_refused(way):
    write_tiffs(images(13), way)
    (file := Path("data/0/00.tif")).write_bytes(file.read_bytes()[:5000])
    with pytest.raises(InputError, match=r"0/00\.tif"):
        decoded()


def test_images_that_differ_only_in_the_order_of_their_bands_are_no_copies():
    values = np.random.default_rng(0).integers(0, 256, (20, 4, 4, 6), np.uint8)
    values = values.repeat(8, axis=1).repeat(8, axis=2)
    values[1], values[3] = values[0][..., [3, 1, 2, 0, 4, 5]], values[2] | 1
    copies = find_copies(identify(values))
    assert (copies[0] == copies[1], copies[2] == copies[3]) == (False, True)


@pytest.mark.parametrize("resize", ["stretch", "pad"])
def test_a_model_of_bands_is_trained_used_reported_and_exported(resize):
    write_tiffs(values := reflectances())
    augment = ["flip", {"jitter": 0.05}, "erase", {"rotate": 5}, "cutmix"]
    run = run_on(size=16, resize=resize, augment=augment)
    answers = run.predict("data")
    assert [each.label for each in answers] == list(map(str, LABELS))
    confidences = [each.confidence for each in answers]
    for same in (values, np.moveaxis(values, 3, 1), list(values), values.astype(np.float32)):
        assert [each.confidence for each in run.predict(same)] == pytest.approx(confidences)
    assert "data:image/webp" in Path(run.report()).read_text()

    run.export("model.pt2")
    metadata, code = {"input": "", "preprocessing": ""}, {}
    model = torch.export.load("model.pt2", extra_files=metadata).module()
    exec(metadata["preprocessing"], code)
    batch = np.stack([code["preprocess"](each) for each in ("data/0/00.tif", values[1])])
    assert model(torch.from_numpy(batch))[:, 0].tolist() == pytest.approx(confidences[:2], abs=1e-5)
    assert "13 bands" in metadata["input"]


def test_a_model_refuses_other_bands_and_other_scales():
    np.savez("x.npz", x=(values := reflectances()), y=LABELS)
    run = run_on()
    Image.new("RGB", (36, 32)).save("photo.png")
    for other, message in (
        ("photo.png", "has 3 bands, but the model takes 13"),
        (values[..., :5], "has 5 bands, but the model takes 13"),
        (values / 10_000, "the training images held uint16"),
        (images(13), "holds uint8"),
    ):
        with pytest.raises(InputError, match=message):
            run.predict(other)
    np.savez("x.npz", x=images(3), y=LABELS)
    tifffile.imwrite("scene.tif", values[0], planarconfig="contig", **BANDS)
    with pytest.raises(InputError, match="has 13 bands, but the model takes 3"):
        run_on().predict("scene.tif")


def test_a_run_that_starts_from_another_keeps_its_ranges():
    np.savez("x.npz", x=(values := reflectances()), y=LABELS)
    earlier = run_on()
    np.savez("x.npz", x=np.concatenate([values, values[:, ::-1] * 2]), y=np.tile(LABELS, 2))
    later = check(tiny({"data": source(), "model": {"from_run": str(earlier.path)}}))
    assert later.data.reading.band_ranges == [(800, 3960)] * 12 + [(2, 21)]
    with pytest.raises(InputError, match="2 ranges, but the images have 13 bands"):
        decoded(band_ranges=[[0, 1], [0, 2]])


def test_too_many_bands_are_refused():
    np.savez("x.npz", x=images(300, (5, 5)), y=LABELS)
    with pytest.raises(InputError, match="300 bands; the limit is 256"):
        check(tiny({"data": source()}))
