"""HEIC photos, and JPEGs that have lost their end."""

import base64
import io
from pathlib import Path

import numpy as np
import pytest
from helpers import tiny, write_pictures
from PIL import Image, ImageFile

from orchestrator import submit
from orchestrator.data.pictures import UnreadablePicture, read_each, read_header, read_picture

# Both are 96x64, red on the left and blue on the right. The first is marked as turned clockwise, in
# its container and again in its EXIF data, as phones do it. pi-heif cannot write such files.
TURNED_HEIC = """
AAAAHGZ0eXBoZWljAAAAAG1pZjFoZWljbWlhZgAAAaFtZXRhAAAAAAAAACFoZGxyAAAAAAAAAABwaWN0AAAAAAAAAAAAAAAA
AAAAADRpbG9jAAAAAERAAAIAAQAAAAABxQABAAAAAAAAAJIAAgAAAAACVwABAAAAAAAAACQAAAA4aWluZgAAAAAAAgAAABVp
bmZlAgAAAAABAABodmMxAAAAABVpbmZlAgAAAQACAABFeGlmAAAAAA5waXRtAAAAAAABAAAA4GlwcnAAAADAaXBjbwAAAHho
dmNDAQNwAAAAkAAAAAAAHvAA/P34+AAADwNgAAEAGEABDAH//wNwAAADAJAAAAMAAAMAHroCQGEAAQArQgEBA3AAAAMAkAAA
AwAAAwAeoDCBBZbqSSmubgIaDAgAAAMAyAAAAwAIQGIAAQAHRAHBcrAiQAAAABNjb2xybmNseAABAA0ABoAAAAAUaXNwZQAA
AAAAAABgAAAAQAAAABBwaXhpAAAAAAMICAgAAAAJaXJvdAMAAAAYaXBtYQAAAAAAAAABAAEFgQIDBIUAAAAaaXJlZgAAAAAA
AAAOY2RzYwACAAEAAQAAAL5tZGF0AAAAjigBrwng40ecuq///vUL//+RbuQ/jCxpIJT/+0Cod/JCZ//eZgaxZMk7/Qdfj8r7
OcV8Bf7RyykZ4ocYAU4yohWQ8qRgSC2UNHNgAO3xTO/k1pStYHt53Na+Gs5ugOdKmntSWr6wPfC+X4H4Pwh+n95Y/PKbtb3K
UJ6lFyo//kb9xPpjVjzRT3lz8LiV6GcAAAAGRXhpZgAATU0AKgAAAAgAAQESAAMAAAABAAYAAAAAAAA=
"""
TEN_BIT_HEIC = """
AAAAHGZ0eXBoZWl4AAAAAG1pZjFoZWl4bWlhZgAAAVNtZXRhAAAAAAAAACFoZGxyAAAAAAAAAABwaWN0AAAAAAAAAAAAAAAA
AAAAACJpbG9jAAAAAERAAAEAAQAAAAABdwABAAAAAAAAAHwAAAAjaWluZgAAAAAAAQAAABVpbmZlAgAAAAABAABodmMxAAAA
AA5waXRtAAAAAAABAAAA02lwcnAAAAC0aXBjbwAAAHVodmNDAQQIAAAAnbgAAAAAHvAA/P36+gAADwNgAAEAF0ABDAH//wQI
AAADAJ24AAADAAAeugJAYQABAClCAQEECAAAAwCduAAAAwAAHqAwgQTZbqSSmubgIaDAgAAADIAAAAMAhGIAAQAHRAHBcrAi
QAAAABNjb2xybmNseAABAA0ABoAAAAAUaXNwZQAAAAAAAABgAAAAQAAAABBwaXhpAAAAAAMKCgoAAAAXaXBtYQAAAAAAAAAB
AAEEgQIDBAAAAIRtZGF0AAAAeCgBrwng47+cvef//y+3//+ow+Q/nxrKSCU//x3cHf1OA//5C6GsWTJPf2XzXt9v7OcWUuHl
RVQeG41PRAblMgR3mqBm//VnWHNduu7+teThNEtbCQ+Ji2oGEfc6A8wcAvWJncOp0x3qbdUcgYtOn452hhknwYYhgA==
"""
KINDS = {
    "baseline": {},
    "progressive": {"progressive": True},
    "full colour": {"subsampling": 0},
    "restart markers": {"restart_marker_blocks": 2},
}


def read(content, shape=(3, 128, 128)):
    Path("picture").write_bytes(content)
    return next(read_each(lambda path: read_picture(path, shape, "stretch"), ["picture"]))


def jpeg(side=128, **options):
    noise = np.random.default_rng(0).normal((200, 40, 40), 12, (side, side, 3)).clip(0, 255)
    Image.fromarray(noise.astype(np.uint8)).save(
        file := io.BytesIO(), "JPEG", quality=90, **options
    )
    return file.getvalue()


def test_a_heic_photo_is_turned_once():
    pixels = read(base64.b64decode(TURNED_HEIC), (3, 96, 64))
    assert read_header("picture")[:2] == (96, 64)
    assert pixels[10, [5, 60]] == pytest.approx(np.array([[200, 0, 0]] * 2), abs=6)
    assert pixels[85, [5, 60]] == pytest.approx(np.array([[0, 0, 200]] * 2), abs=6)


def test_ten_bits_of_heic_keep_their_brightness():
    pixels = read(base64.b64decode(TEN_BIT_HEIC), (3, 64, 96))
    assert pixels[30, [5, 90]] == pytest.approx(np.array([[200, 0, 0], [0, 0, 200]]), abs=6)


def test_a_cut_heic_is_unreadable():
    assert isinstance(read(base64.b64decode(TEN_BIT_HEIC)[:-30]), UnreadablePicture)


def test_both_kinds_are_trained_on_and_labelled_without_changing_pillow():
    write_pictures(Path("data"), 20, "ab")
    Path("data/a/phone.HEIC").write_bytes(base64.b64decode(TURNED_HEIC))
    Path("data/b/short.jpg").write_bytes(jpeg()[:-150])
    run = submit(tiny({"data": {"source": "folder", "path": "data"}}))
    assert len(run.predict("data")) == 22
    assert not ImageFile.LOAD_TRUNCATED_IMAGES
    assert "HEIF" not in Image.OPEN


@pytest.mark.parametrize("options", KINDS.values(), ids=KINDS)
def test_a_jpeg_without_its_end_loads(options):
    whole = read(content := jpeg(**options))
    for cut in (1, 2):
        assert np.array_equal(read(content[:-cut]), whole)
    assert (read(content[:-40]) != whole).any(axis=2).mean() < 0.05


@pytest.mark.parametrize("is_lenient", [False, True])
@pytest.mark.parametrize("options", KINDS.values(), ids=KINDS)
def test_a_jpeg_that_has_lost_part_of_its_picture_is_unreadable(options, is_lenient, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", is_lenient)
    content = jpeg(**options)
    before_markers = [at for at, byte in enumerate(content) if byte == 0xFF][::5]
    for length in (*range(100, len(content), 331), *before_markers):
        if length < 0.85 * len(content):
            assert isinstance(read(content[:length]), UnreadablePicture), length


def test_zeros_do_not_stand_in_for_the_rest_of_a_download():
    content = jpeg()
    assert "of the picture is missing" in read(content[:3000].ljust(len(content), b"\0")).reason


def test_a_thumbnail_does_not_stand_in_for_the_later_scans():
    content = jpeg(progressive=True, exif=b"Exif\0\0" + jpeg(16))
    assert "before its last scan" in read(content[: content.rindex(b"\xff\xda")]).reason
