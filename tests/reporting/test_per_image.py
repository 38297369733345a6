"""The results for each image, in Python, in the CSV and in the report."""

import csv
from collections import Counter
from pathlib import Path

import pytest
from painted import measured_pictures, paint, save, spec_for, swatch, tagged_pictures, write_table
from typer.testing import CliRunner

from orchestrator import InputError, set_threshold, submit
from orchestrator.cli.app import app
from orchestrator.inference.mistakes import mistakes_by_class, precision_recall_curves
from orchestrator.runs.per_image import ImageResult


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Two of its test pictures are green, but are labelled as red."""
    data = tmp_path_factory.mktemp("photos")
    paint(f"{data}/train/{{}}", 20)
    paint(f"{data}/test/{{}}", 4)
    for name in ("<i>.png", "odd.png"):
        save(data / "test/red" / name, swatch("green", name))
    return submit(spec_for(data), out=tmp_path_factory.mktemp("run"))


def rows_in(file):
    return list(csv.DictReader(Path(file).read_text().splitlines()))


def test_the_rows_agree_with_the_score_and_with_predict(run):
    assert run.evaluate(per_image="rows.csv") == run.evaluate()
    rows, data = rows_in("rows.csv"), Path(run._predictor.reader.trained_on.path)
    assert list(rows[0]) == ["path", "split", "label", "prediction", "confidence"]
    wrong = [row["path"] for row in rows if row["label"] != row["prediction"]]
    assert wrong == ["test/red/<i>.png", "test/red/odd.png"]
    assert run.result.test.accuracy == pytest.approx(1 - len(wrong) / len(rows))
    for row, expected in zip(rows, run.predict([data / row["path"] for row in rows]), strict=True):
        assert row["prediction"] == expected.label
        assert float(row["confidence"]) == pytest.approx(expected.confidence, abs=1e-5)


def test_any_split_is_scored_and_only_the_test_score_has_no_warning(run):
    sizes = {"train": 36, "validation": 4, "test": 10}
    command = ["evaluate", str(run.path), "--split", "all", "--per-image", "new/all.csv"]
    assert "trained or chosen on most" in CliRunner().invoke(app, command).stdout
    assert Counter(row["split"] for row in rows_in("new/all.csv")) == sizes
    for split, size in sizes.items():
        assert [each.split for each in run.per_image(split=split)] == [split] * size
        assert hasattr(run.evaluate(split=split), "notes") == (split != "test")
    with pytest.raises(InputError, match="one of train, validation, test, all"):
        run.evaluate(split="val")


def test_a_file_that_someone_has_edited_is_not_replaced(run):
    for _ in range(2):
        run.evaluate(per_image="rows.csv")
    header, first, *others = Path("rows.csv").read_text().splitlines()
    relabelled = first.replace(",test,", ",test,really ")
    for lines in (
        [f"{header},verdict", first, *others],
        [header, first],
        [header, relabelled, *others],
    ):
        Path("rows.csv").write_text(text := "\n".join(lines))
        with pytest.raises(InputError, match="has been edited"):
            run.evaluate(per_image="rows.csv")
        assert Path("rows.csv").read_text() == text


def test_the_report_states_the_operating_point(run):
    changed = set_threshold(run.copy("copy"), "red", recall=0.9)
    threshold = changed.result.test.operating_point.threshold
    assert f"at a threshold of {threshold:.3g}" in changed.report().read_text()


def test_other_data_has_rows_only_for_what_is_scored(run):
    data = Path(run._predictor.reader.trained_on.path)
    Path("a.png").write_text("damaged")
    Path("seen.png").write_bytes((data / "train/red/0.png").read_bytes())
    save("=new.png", swatch("green", 5))
    write_table("other.csv", "path,label", [(x, "red") for x in ("a.png", "seen.png", "=new.png")])
    run.evaluate("other.csv", per_image="rows.csv", overrides={"data.skip_unreadable": True})
    assert [list(row.values())[:4] for row in rows_in("rows.csv")] == [
        ["'=new.png", "other", "red", "green"]
    ]
    with pytest.raises(InputError, match="has no test split"):
        run.evaluate("other.csv", split="test")
    with pytest.raises(InputError, match="is not a per-image file"):
        run.evaluate(per_image="other.csv")


def test_the_report_names_the_mistakes_by_class_and_confusion(run):
    page = run.report("report.html").read_text()
    assert "<b>red</b>: 2 mistakes, and 6 images" in page
    assert "Taken for green: 2 images" in page
    assert "<small>test/<wbr>red/<wbr>&lt;i&gt;.png</small>" in page
    assert 'alt="Precision against recall"' in page


def test_tags_are_joined_and_each_has_its_confidence():
    tags = tagged_pictures(48)
    write_table("tags.csv", "path,tags", [(file, ";".join(each)) for file, each in tags.items()])
    run = submit(spec_for("tags.csv"))
    run.evaluate(split="all", per_image="rows.csv")
    rows = rows_in("rows.csv")
    assert {row["path"]: row["label"] for row in rows} == {k: ";".join(v) for k, v in tags.items()}
    for row, expected in zip(rows, run.predict([row["path"] for row in rows]), strict=True):
        assert row["prediction"] == ";".join(sorted(expected.labels))
        assert float(row["confidence_red"]) == pytest.approx(expected.confidences["red"], abs=1e-5)


def test_numbers_keep_their_units():
    numbers = measured_pictures(30)
    write_table("n.csv", "path,price,mass", [(file, *each) for file, each in numbers.items()])
    run = submit(spec_for("n.csv", label_column=["price", "mass"]) | {"task": "regression"})
    scores, rows = run.evaluate(per_image="rows.csv"), rows_in("rows.csv")
    assert all(float(row["label_mass"]) == numbers[row["path"]][1] for row in rows)
    errors = [abs(float(row["label_price"]) - float(row["prediction_price"])) for row in rows]
    assert sum(errors) / len(rows) == pytest.approx(scores.per_output["mae"][0])
    assert {row["confidence"] for row in rows} == {""}


def test_a_tag_s_curve_and_mistakes_are_those_worked_out_by_hand():
    cases = [(["a"], 0.9), ([], 0.7), (["a"], 0.7), (["a"], 0.2), ([], 0.1)]
    results = [
        ImageResult("", "test", label, ["a"] * (x > 0.5), x, 0, {"a": x}) for label, x in cases
    ]
    (curve,) = precision_recall_curves(results)
    assert curve.recall == pytest.approx([1 / 3, 2 / 3, 1, 1])
    assert curve.precision == pytest.approx([1, 2 / 3, 3 / 4, 3 / 5])
    assert curve.operating_point == pytest.approx((2 / 3, 2 / 3))
    assert mistakes_by_class(results, list) == [
        ("a", 3, 2, [("Given wrongly", 1, [1]), ("Missed", 1, [3])])
    ]
