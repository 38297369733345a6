"""Looking at finished runs, and putting their models to work."""

import csv
import io
import json
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import CLI, NOISY_LAYERS, ROOT, cli, digits, tiny, write_pictures
from PIL import Image
from scipy.stats import binomtest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from orchestrator import InputError, UnreadableError, compare, load_run, report, resume, submit
from orchestrator.runs.statistics import interval

NAMES = ["[red]one", "=7 <b>", "$x^2$ \x1b[31m\nred"]
SHOWN_NAMES = [*NAMES[:2], "$x^2$ ?[31m?red"]
WITHOUT_US = """
import json, sys
sys.modules["orchestrator"] = sys.modules["torch"] = None
import numpy as np, onnxruntime
from PIL import Image
session = onnxruntime.InferenceSession(sys.argv[1])
classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
images = np.stack([np.array(Image.open(file), np.float32)[None] for file in sys.argv[2:]])
print(json.dumps([classes[each] for each in session.run(None, {"images": images})[0].argmax(1)]))
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A run on pictures with awkward class names, and more such pictures."""
    home = tmp_path_factory.mktemp("home")
    write_pictures(home / "pictures", 300, NAMES)
    write_pictures(home / "new", 30, NAMES, first=300)
    data = {"source": "folder", "path": str(home / "pictures"), "augment": ["rotate", "mixup"]}
    changes = {"data": {**data, "test_augment": ["shift"]}, "model.layers": NOISY_LAYERS}
    submit(tiny({**changes, "train.epochs": 4}), out=home / "first")
    (home / "first").rename(home / "run")
    return home


def new_files(home):
    return sorted((home / "new").glob("*/*.png"))


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.text, self.links, self.tags = "", [], []
        self.feed(Path(file).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.links += [value for key, value in attrs if key in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_evaluate_gives_the_printed_score_after_a_move_and_scores_other_data(home):
    run = load_run(home / "run")
    assert json.loads(cli("evaluate", run.path, "--json").stdout) == run.result.test.model_dump(
        mode="json"
    )
    assert run.evaluate(home / "pictures") == run.result.test
    # Most of a copy's pictures were trained on too.
    assert run.evaluate(shutil.copytree(home / "pictures", "copy")) == run.result.test
    hits = [each.label == Path(each.path).parent.name for each in run.predict(home / "new")]
    assert run.evaluate(home / "new").accuracy == pytest.approx(np.mean(hits)) != 0
    write_pictures(Path("other"), 4, [NAMES[0], "cat"])
    with pytest.raises(InputError, match="does not know the classes 'cat'"):
        run.evaluate("other")


def test_every_kind_of_input_gets_the_same_answers(home):
    run, files = load_run(home / "run"), new_files(home)
    images = np.stack([np.array(Image.open(file)) for file in files])
    np.savez("floats.npz", x=images[:, None] / 255)
    np.savetxt(
        "pixels.csv",
        images.reshape(30, -1),
        "%d",
        ",",
        header=",".join(f"pixel{n}" for n in range(784)),
        comments="",
    )
    Path("paths.csv").write_text("Image\n" + "\n".join(f'"{file}"' for file in files))
    expected = run.predict(files)
    for one in (images[0], np.array(Image.open(files[0]).convert("RGB"))):
        assert [each.label for each in run.predict(one)] == [expected[0].label]
    for inputs in (images, map(Image.open, files), "floats.npz", "pixels.csv", "paths.csv"):
        answers = run.predict(inputs)
        assert [each.label for each in answers] == [each.label for each in expected]
        assert [each.confidence for each in answers] == pytest.approx(
            [e.confidence for e in expected]
        )


def test_an_answer_names_its_input_as_it_was_given_and_settings_reach_pictures(home):
    run, file = load_run(home / "run"), new_files(home)[0]
    (answer,) = run.predict(shutil.copy(file, "cafe\u0301.png"))
    assert Path(answer.path).exists()
    image = np.array(Image.open(file))
    assert [each.path for each in run.predict([image, image])] == ["array[0][0]", "array[1][0]"]
    Image.fromarray((image / 255 * 4095).round().astype(np.uint16)).save("deep.png")
    assert run.predict("deep.png", overrides={"data.bits": 12})[0].confidence == answer.confidence


def test_flat_rows_stay_rows_for_a_model_that_resizes_them():
    images, labels = digits(60)
    np.savez("flat.npz", x=(rows := images.reshape(60, -1)), y=labels)
    run = submit(tiny({"data": {"source": "npz", "path": "flat.npz", "size": 32}}))
    assert len(run.predict(rows)) == 60


def test_a_missing_or_damaged_picture_is_named_and_gets_no_label(home):
    Path("damaged.png").write_bytes((good := new_files(home)[0]).read_bytes()[:90])
    done = cli("predict", home / "run", "gone.png", good, "damaged.png", "--json", "--top", 9)
    (answer,) = json.loads(done.stdout)
    assert (done.returncode, answer["path"], len(answer["top"])) == (2, str(good), 3)
    assert sum(each["confidence"] for each in answer["top"]) == pytest.approx(1)
    assert "gone.png: No such file" in done.stderr
    assert "damaged.png: image file is truncated" in done.stderr
    with pytest.raises(UnreadableError):
        load_run(home / "run").predict("gone.png")


def test_predict_starts_no_ray_and_importing_loads_nothing(home):
    code = (
        "import sys, orchestrator; assert 'pydantic' not in sys.modules; "
        "orchestrator.load_run(sys.argv[1]).predict(sys.argv[2]); "
        "print({'ray', 'torchvision'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", code, home / "run", home / "new"]
    assert subprocess.check_output(command, text=True) == "set()\n"


def test_class_names_stay_text(home):
    run = home / "run"
    for shown in (cli("show", run).stdout, cli("predict", run, home / "new").stdout):
        assert all(name in shown for name in SHOWN_NAMES)
        assert "\x1b" not in shown
    rows = csv.DictReader(io.StringIO(cli("predict", run, home / "new", "--csv").stdout))
    assert {row["label"] for row in rows} == {NAMES[0], "'=7 <b>", SHOWN_NAMES[2]}
    page = Page(report([run], "report.html"))
    assert all(name.replace("\x1b", "?") in page.text for name in NAMES)
    assert "\x1b" not in page.text
    assert all(link.startswith("data:") for link in page.links)
    assert (len(page.links) > 70, "script" in page.tags) == (True, False)


def test_a_path_stays_on_its_line_and_is_exact_in_json(home):
    name = shutil.copy(new_files(home)[0], "a\n\r\x1b[2J\x9b\u2028.png")
    done = cli("predict", home / "run", name, f"gone {name}", "--csv")
    assert done.stdout.splitlines()[1].startswith("a???[2J??.png,")
    assert done.stderr.splitlines()[1].startswith("  gone a???[2J??.png: No such file")
    shown = cli("predict", home / "run", name, "--json").stdout
    assert (json.loads(shown)[0]["path"], shown.isascii(), "\x1b" in shown) == (name, True, False)


@pytest.mark.parametrize("name", ["index.html", "theirs.onnx", "theirs.pt2"])
def test_a_report_or_an_export_replaces_only_its_own_kind(home, name):
    run = load_run(home / "run")
    write = run.report if name.endswith("html") else run.export
    Path(name).write_text("<!doctype html><title>Mine</title>")
    with pytest.raises(InputError, match=f"{name} exists and is not"):
        write(name)
    assert Path(name).read_text() == "<!doctype html><title>Mine</title>"
    Path(name).unlink()
    first = write(name).stat().st_ino
    assert write(name).stat().st_ino != first


def test_a_report_does_without_data_that_has_gone(home, empty_cache):
    (home / "pictures").rename(home / "away")
    try:
        assert "The pictures are left out" in Page(report([home / "run"], "report.html")).text
    finally:
        (home / "away").rename(home / "pictures")


def test_exports_answer_as_the_run_does_without_our_package(home):
    run, files = load_run(home / "run"), new_files(home)
    labels = [each.label for each in run.predict(files)]
    command = [sys.executable, "-c", WITHOUT_US, run.export("model.onnx"), *files]
    assert json.loads(subprocess.check_output(command)) == labels
    facts = {"classes": "", "input_shape": ""}
    program = torch.export.load(run.export("model.pt2"), extra_files=facts).module()
    images = torch.tensor(np.stack([np.array(Image.open(file)) for file in files]))[:, None].float()
    assert [json.loads(facts["classes"])[each] for each in program(images).argmax(1)] == labels
    assert json.loads(facts["input_shape"]) == [1, 28, 28]
    for file in ("model.onnx", "model.pt2"):
        assert str(ROOT).encode() not in Path(file).read_bytes()
    with pytest.raises(InputError, match=r"ends in \.onnx or \.pt2"):
        run.export("spec.yaml")


def test_tensorboard_reads_every_epoch_once_also_after_a_resume(home):
    run = resume(shutil.copytree(home / "run", "run"), epochs=6)
    events = EventAccumulator("run/tensorboard").Reload().Scalars("accuracy/validation")
    assert [each.step for each in events] == [1, 2, 3, 4, 5, 6]
    assert [each.value for each in events] == pytest.approx([e.val_accuracy for e in run.history])


def test_compare_gives_unlike_networks_layer_by_layer():
    convolution = {"conv": {"filters": 4, "kernel": 5, "activation": "relu"}}
    networks = {"a": [{"dense": "classes"}], "b": [convolution, "max_pool", {"dense": "classes"}]}
    for name, layers in networks.items():
        submit(tiny({"model.layers": layers}), out=name)
    for entry in compare(["a", "b"]).entries:
        assert list(entry.values.values()) == [*networks[entry.path], "-", "-"][:3]
    assert "{conv: {activation: relu, filters: 4, kernel: 5}}" in cli("compare", "a", "b").stdout


def test_compare_ranks_and_says_what_differs_and_what_is_noise(home):
    base = tiny({"data.test": True, "data.validation": 0.3})
    for name, changes in {
        "a": {},
        "b": {"train.clip_norm": 99},
        "weak": {"train.optimizer.lr": 1e-5},
    }.items():
        submit(base, overrides=changes, out=name)
    first, second, weak = compare(["weak", "a", "b"]).entries
    assert (weak.path, weak.values) == (
        "weak",
        {"train.clip_norm": None, "train.optimizer.lr": 1e-5},
    )
    assert (first.is_within_noise, second.is_within_noise, weak.is_within_noise) == (
        False,
        True,
        False,
    )
    assert "used other data" in cli("compare", "a", home / "run").stdout
    assert "within noise of #1" in Page(report(["a", "b", "weak"])).text

    scores = load_run("a").result.validation
    theirs = binomtest(round(scores.accuracy * scores.count), scores.count).proportion_ci(
        method="wilson"
    )
    assert interval(scores) == pytest.approx(theirs, abs=1e-4)


def test_a_narrow_terminal_and_a_closed_pipe_are_no_error(home):
    narrow = {"COLUMNS": "30", "TTY_COMPATIBLE": "1", "NO_COLOR": "1", "PATH": ""}
    assert "Validation" in cli("show", home / "run", env=narrow).stdout
    for command in (["show", home / "run"], ["list", home], ["schema"]):
        with subprocess.Popen(
            [*CLI, *command], stdout=subprocess.PIPE, stderr=subprocess.PIPE
        ) as process:
            process.stdout.close()
            assert (process.stderr.read(), process.wait()) == (b"", 0)
