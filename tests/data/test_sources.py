"""The built-in datasets: from the user's folder, by download, and through the cache."""

import hashlib
import io
import pickle
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from typing import get_args

import numpy as np
import pytest
import scipy.io
from helpers import write_idx, write_idx_set
from torchvision import datasets

from orchestrator import InputError
from orchestrator.data.cache import load_decoded
from orchestrator.data.dataset import load_dataset, summarise
from orchestrator.data.images import LabelledImages
from orchestrator.data.sources.built_in import SOURCES, IdxSource
from orchestrator.spec.data import BuiltInName, DataSpec

pytestmark = pytest.mark.usefixtures("empty_cache")


def load(source, path=None):
    decoded = load_decoded(DataSpec(source=source, path=path and str(path)))
    images, labels = decoded.pool.images, decoded.pool.labels
    splits = {
        name: LabelledImages(images[rows := decoded.rows(name)], labels[rows])
        for name in ("train", "test")
    }
    return SimpleNamespace(classes=decoded.classes, **splits)


def md5(content):
    return hashlib.md5(content).hexdigest()


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A server on loopback that stands in for KMNIST's."""
    images, _ = write_idx_set(served := tmp_path / "served", ".gz")
    state = SimpleNamespace(images=images, requests=[], cuts_short=False)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            content = (served / self.path.lstrip("/")).read_bytes()
            state.requests.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(content[:20] if state.cuts_short else content)

        def do_HEAD(self):
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        resources = [(file.name, md5(file.read_bytes())) for file in sorted(served.iterdir())]
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(datasets.KMNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"])
        monkeypatch.setattr(datasets.KMNIST, "resources", resources)
        yield state
        server.shutdown()


def test_all_of_mnist_is_in_the_package():
    summary = summarise(load_dataset(DataSpec(source="mnist")))
    assert [summary.count(split) for split in summary.class_counts] == [54_000, 6_000, 10_000]
    assert summary.shape == (1, 28, 28)
    assert (*summary.mean, *summary.std) == pytest.approx((0.1307, 0.3081), abs=5e-4)


@pytest.mark.parametrize("name", get_args(BuiltInName))
def test_every_source_says_what_it_lacks(name, tmp_path):
    with pytest.raises(InputError, match=f"lacks {name}. Put there: .*http"):
        load(name, tmp_path)


def test_class_names_agree_with_torchvision():
    for name in ("fashion_mnist", "kmnist"):
        assert SOURCES[name].classes == SOURCES[name].torchvision_class.classes
    for source in SOURCES.values():
        if isinstance(source, IdxSource) and source.torchvision_name == "EMNIST":
            theirs = datasets.EMNIST.classes_split_dict[source.part]
            assert source.classes == [name for name in theirs if name != "N/A"]


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("folder", ["", "raw", "FashionMNIST/raw"])
def test_idx_files_are_read_in_place_and_left_alone(tmp_path, folder, suffix):
    images, labels = write_idx_set(tmp_path / "my data" / folder, suffix)
    before = sorted((tmp_path / "my data").rglob("*"))
    decoded = load("fashion_mnist", tmp_path / "my data")
    assert np.array_equal(decoded.train.images[..., 0], images)
    assert np.array_equal(decoded.test.labels, labels)
    assert sorted((tmp_path / "my data").rglob("*")) == before


def test_one_dataset_is_not_taken_for_its_sibling(tmp_path):
    write_idx_set(tmp_path / "MNIST" / "raw")
    with pytest.raises(InputError, match="holds MNIST, not FashionMNIST"):
        load("fashion_mnist", tmp_path / "MNIST")


def test_emnist_letters_stand_upright_and_count_from_zero(tmp_path):
    stems = ("emnist-letters-train", "emnist-letters-test")
    images, labels = write_idx_set(tmp_path / "EMNIST" / "raw", stems=stems, labels=range(1, 27))
    decoded = load("emnist_letters", tmp_path)
    assert np.array_equal(decoded.train.images[..., 0], images.swapaxes(1, 2))
    assert np.array_equal(decoded.train.labels, labels - 1)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:-9]), "cannot read"),
        (lambda file: file.write_bytes(b"<html>Not found</html>"), "not an IDX file"),
        (lambda file: file.write_bytes(bytes([0, 0, 8, 1, 0, 0, 0, 40, 1])), "1 values, not 40"),
        (lambda file: write_idx(file, np.zeros(39)), "40 images, but .* 39 labels"),
        (lambda file: write_idx(file, np.full(40, 10)), "outside its 10 classes"),
    ],
)
def test_damaged_idx_files_are_refused(tmp_path, damage, message):
    write_idx_set(tmp_path, ".gz")
    damage(tmp_path / "train-labels-idx1-ubyte.gz")
    with pytest.raises(InputError, match=message):
        load("kmnist", tmp_path)


@pytest.mark.parametrize("is_unpacked", [False, True])
@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_cifar_is_read_only_if_its_checksums_match(tmp_path, monkeypatch, name, is_unpacked):
    source, reader = SOURCES[name], SOURCES[name].torchvision_class
    assert (source.archive, source.folder) == (reader.filename, reader.base_folder)
    images = np.random.default_rng(0).integers(0, 256, (4, 3, 32, 32), np.uint8)
    batch = pickle.dumps({"data": images.reshape(4, -1), "labels": [0, 1, 1, 0]})
    meta = pickle.dumps({reader.meta["key"]: ["cat", "dog"]})
    (root := tmp_path / "data").mkdir()
    with tarfile.open(root / source.archive, "w:gz") as archive:
        for member, content in {"batch": batch, "meta": meta}.items():
            info = tarfile.TarInfo(f"{source.folder}/{member}")
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    if is_unpacked:
        datasets.utils.extract_archive(root / source.archive, remove_finished=True)
    with pytest.raises(InputError, match="damaged or incomplete"):
        load(name, root)

    monkeypatch.setattr(reader, "train_list", [["batch", md5(batch)]])
    monkeypatch.setattr(reader, "test_list", [["batch", md5(batch)]])
    monkeypatch.setattr(reader, "meta", {**reader.meta, "filename": "meta", "md5": md5(meta)})
    decoded = load(name, root)
    assert decoded.classes == ["cat", "dog"]
    assert np.array_equal(decoded.train.images, images.transpose(0, 2, 3, 1))
    assert len(list(root.iterdir())) == 1


def test_svhn_calls_its_tenth_class_zero(tmp_path, monkeypatch):
    images = np.random.default_rng(0).integers(0, 256, (32, 32, 3, 2), np.uint8)
    for split in ("train", "test"):
        file = tmp_path / f"{split}_32x32.mat"
        scipy.io.savemat(file, {"X": images, "y": [[10], [3]]})
        monkeypatch.setitem(
            datasets.SVHN.split_list, split, ["", file.name, md5(file.read_bytes())]
        )
    decoded = load("svhn", tmp_path)
    assert decoded.train.labels.tolist() == [0, 3]
    assert np.array_equal(decoded.train.images, images.transpose(3, 0, 1, 2))


def test_four_readers_and_an_empty_cache_download_once(mirror):
    with ThreadPoolExecutor(4) as pool:
        for decoded in pool.map(load, ["kmnist"] * 4):
            assert np.array_equal(decoded.train.images[..., 0], mirror.images)
    assert len(mirror.requests) == 4 * 2  # torchvision asks for each file once for redirects.


def test_a_download_cut_short_says_what_to_fetch_and_is_not_kept(mirror, empty_cache):
    mirror.cuts_short = True
    with pytest.raises(InputError, match=r"(?s)train-images-idx3-ubyte\.gz.*data\.path"):
        load("kmnist")
    assert not [file for file in empty_cache.rglob("*") if file.is_file() and file.stat().st_size]
    mirror.cuts_short = False
    assert np.array_equal(load("kmnist").train.images[..., 0], mirror.images)


def test_the_cache_notices_changed_files(tmp_path):
    for seed in (1, 2):
        images, _ = write_idx_set(tmp_path, seed=seed)
        assert np.array_equal(load("mnist", tmp_path).train.images[..., 0], images)


@pytest.mark.parametrize("name", ["pixels", "columns.npy", "index.json"])
def test_a_damaged_cache_is_rebuilt(tmp_path, empty_cache, name):
    images, _ = write_idx_set(tmp_path)
    load("mnist", tmp_path)
    (file,) = empty_cache.glob(f"*/{name}")
    file.write_bytes(file.read_bytes()[:150])
    assert np.array_equal(load("mnist", tmp_path).train.images[..., 0], images)
