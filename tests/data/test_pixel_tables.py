"""A table may hold all of an image's pixels in one cell."""

import numpy as np
from label_reading import read, refusal
from painted import write_table


def test_pixels_in_one_cell_with_a_public_and_a_private_test():
    images = np.random.default_rng(0).integers(0, 256, (4, 200, 200))
    usage = ["Training", "Training", "PublicTest", "PrivateTest"]
    rows = [(n % 2, " ".join(map(str, x.ravel())), usage[n]) for n, x in enumerate(images)]
    write_table("faces.csv", "emotion,pixels,Usage", rows)
    found = {part.split: part.images[..., 0].tolist() for part in read("faces.csv").parts}
    expected = {"train": images[:2], "validation": images[2:3], "test": images[3:]}
    assert found == {split: each.tolist() for split, each in expected.items()}
    write_table("faces.csv", "emotion,pixels,Usage", [*rows, (0, "1 2 3 4", "Training")])
    assert "faces.csv:6: 4 pixels" in str(refusal("faces.csv"))


def test_a_folder_may_hold_a_table_of_pixels_in_place_of_pictures():
    images = np.arange(32).reshape(2, 4, 4) * 8
    rows = [(n, " ".join(map(str, image.ravel()))) for n, image in enumerate(images)]
    write_table("data/faces/faces.csv", "emotion,pixels", rows)
    assert read().parts[0].images[..., 0].tolist() == images.tolist()
