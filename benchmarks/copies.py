"""The search for copies in a folder of pictures: what it costs, finds, and takes for a copy."""

import argparse
import io
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from orchestrator.data.cache import USUAL_SIDE
from orchestrator.data.decoding import decode, map_pixels, plan_decoding, survey, write_pixels
from orchestrator.data.duplicates import find_copies, identify
from orchestrator.data.sources.reading import read_own
from orchestrator.spec.data import DataSpec

PLANTED = 200
# Each has the factor of the resizing, its filter, and the quality of the JPEG or None for a PNG.
WAYS = {
    "JPEG at quality 75": (1, Image.Resampling.BICUBIC, 75),
    "JPEG at quality 50": (1, Image.Resampling.BICUBIC, 50),
    "Doubled, as JPEG": (2, Image.Resampling.BILINEAR, 75),
    "Halved, as JPEG": (0.5, Image.Resampling.BICUBIC, 75),
    "Enlarged 1.5 times by the nearest pixel": (1.5, Image.Resampling.NEAREST, None),
}


def saved_again(path, factor, resampling, quality):
    with Image.open(path) as picture:
        resized = picture.resize([round(side * factor) for side in picture.size], resampling)
    resized.save(file := io.BytesIO(), "JPEG" if quality else "PNG", quality=quality)
    return file.getvalue()


def decoded(contents, data, file, shape=None):
    headers = survey(contents.parts)
    planned, reading = plan_decoding(contents, headers, data, USUAL_SIDE)
    write_pixels(file, decode(contents.parts, shape or planned, data, reading), len(headers))
    return map_pixels(file, len(headers), shape or planned), headers, shape or planned


def main(folder, scratch):
    data = DataSpec(source="folder", path=folder)
    contents, started = read_own(data), time.perf_counter()
    pixels, headers, shape = decoded(contents, data, scratch / "pixels")
    decoding, started = time.perf_counter() - started, time.perf_counter()
    groups = find_copies(identities := identify(pixels, headers))
    search, count = time.perf_counter() - started, len(groups)
    print(f"Decoding {count:,} pictures: {decoding:.2f} s")
    print(f"Finding copies: {search:.2f} s, {search / decoding:.1%} on top")
    exact = len(set(identities["fingerprint"]))
    print(f"Found as they are: {count - exact} exact and {exact - len(set(groups))} near copies")

    paths = [path for part in contents.parts for path in part.images]
    chosen = np.random.default_rng(0).permutation(count)[: PLANTED * len(WAYS)]
    for index, row in enumerate(chosen):
        way = index // PLANTED
        (file := scratch / "copies" / str(way) / f"{index:04}.png").parent.mkdir(
            parents=True, exist_ok=True
        )
        file.write_bytes(saved_again(paths[row], *list(WAYS.values())[way]))
    data = DataSpec(source="folder", path=str(scratch / "copies"))
    copies, headers, _ = decoded(read_own(data), data, scratch / "copied pixels", shape)
    groups = find_copies(np.concatenate([identities, identify(copies, headers)]))
    found = (groups[chosen] == groups[count:]).reshape(len(WAYS), -1).mean(axis=1)
    for name, share in zip(WAYS, found, strict=True):
        print(f"{name}: {share:.1%} of {PLANTED} planted copies found")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="A folder of class folders, with 1,000 pictures or more.")
    with tempfile.TemporaryDirectory() as name:
        main(parser.parse_args().folder, Path(name))
