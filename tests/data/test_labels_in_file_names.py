"""Labels are taken from the names of the picture files, unless those names mean something else."""

import pytest
from label_reading import draw, labels, read, refusal
from painted import TWO, offered, run_on


@pytest.mark.parametrize("name", ["{}.{}.jpg", "{}_{}.jpg", "{} ({}).png", "{}{}.png"])
def test_labels_in_file_names(name):
    files = draw({f"data/train/{name.format(c, n)}": c for c in TWO for n in range(4)})
    draw({f"data/test1/{name.format('test', n)}": "red" for n in range(4)})
    assert labels(read()) == files


@pytest.mark.parametrize("prefixes", [("IMG", "DSC"), ("patientA", "patientB"), ("p01", "p02")])
def test_prefixes_of_cameras_and_patients_are_no_labels(prefixes):
    draw({f"data/{prefix}_{n}.jpg": "red" for prefix in prefixes for n in range(4)})
    assert "has no class folders" in str(refusal())


def test_abbreviations_in_file_names_are_labels_only_once_that_is_stated():
    files = draw({f"data/{prefix}_{n}.jpg": prefix for prefix in ("AK", "BCC") for n in range(4)})
    assert labels(read(overrides=offered(refusal())[0])) == files


def test_a_stated_pattern():
    files = draw({f"data/part{n % 2}/{20 + n}_1_0_2017.jpg": str(20 + n) for n in range(4)})
    assert labels(read(label_pattern=r"^(\d+)_")) == files
    for pattern, message in (("(", "not a regular"), ("x", "one group"), ("(x)", "fits no")):
        assert message in str(refusal(label_pattern=pattern))


def test_a_run_reads_labels_in_the_names_of_new_files():
    draw({f"data/{c}.{n}.png": c for c in TWO for n in range(10)})
    draw({"new/red.77.png": "red", "new/green.78.png": "green"})
    scores = run_on().evaluate("new")
    assert (scores.accuracy, scores.count) == (1, 2)
