"""A cluster's head lists pictures on S3 without downloading them, and gets the same entry."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from s3_server import s3_server
from smooth_photos import write_photos

from orchestrator import InputError
from orchestrator.data import entry_writer
from orchestrator.data.cache import load_decoded
from orchestrator.data.entry import read_identities
from orchestrator.data.pictures import is_picture
from orchestrator.data.shard_decoding import Cluster
from orchestrator.spec.data import DataSpec
from orchestrator.storage.s3 import S3FileSystem

pytestmark = pytest.mark.usefixtures("empty_cache")


@pytest.fixture(scope="module")
def s3():
    with s3_server() as client:
        yield client


class Head:
    """Decodes the folder `set` from S3, and notes the pictures that it fetches outside of tasks."""

    def __init__(self, s3, prefix):
        self.s3, self.prefix = s3, prefix
        self.fetched, self.tasks, self.is_on_a_node = [], 0, False

    def noting(self, method):
        def noted(store, key, *arguments):
            if is_picture(key) and not self.is_on_a_node:
                self.fetched.append(key.partition("/set/")[2])
            return method(store, key, *arguments)

        return noted

    def run(self, tasks):
        self.tasks, self.is_on_a_node = self.tasks + len(tasks), True
        results = [pickle.loads(pickle.dumps(task)).run() for task in tasks]
        self.is_on_a_node = False
        return results

    def decode(self, path="set", **settings):
        """Also asserts that the entry is the one that the local folder gives."""
        for file in filter(Path.is_file, Path("set").rglob("*")):
            self.s3.put_object(Bucket="lab", Key=f"{self.prefix}/{file}", Body=file.read_bytes())
        settings = {"source": "folder", "size": 96, "cache": "compact"} | settings
        data = DataSpec(path=f"s3://lab/{self.prefix}/{path}", **settings)
        remote = load_decoded(data, cluster=Cluster(Path("shared").absolute(), self.run))
        local = load_decoded(DataSpec(path=path, **settings))
        for field in ("digest", "source_digest", "classes", "audit", "reading"):
            assert getattr(remote, field) == getattr(local, field)
        rows = np.arange(len(local.splits))
        assert np.array_equal(remote.pool.images[rows], local.pool.images[rows])
        assert np.array_equal(remote.splits, local.splits)
        assert np.array_equal(read_identities(remote), read_identities(local))
        assert remote.names() == local.names()
        return remote


@pytest.fixture
def head(s3, tmp_path, monkeypatch):
    head = Head(s3, tmp_path.name)
    for name in ("read", "read_range", "download"):
        monkeypatch.setattr(S3FileSystem, name, head.noting(getattr(S3FileSystem, name)))
    return head


def test_the_head_fetches_no_picture_even_if_some_are_broken_or_copies(head):
    files = write_photos(Path("set/train"), 12)
    write_photos(Path("set/test"), 4, side=90)
    shutil.copy(files[0], files[0].with_name("a copy + 1.JPG"))
    files[5].write_bytes(b"")
    files[6].write_bytes(b"not a picture")
    assert len(head.decode(skip_unreadable=True, size=None).splits) == 15
    assert head.fetched == []


@pytest.mark.parametrize(("source", "path"), [("folder", "set"), ("csv", "set/labels.csv")])
def test_the_head_fetches_only_the_table_of_labels(head, source, path):
    Path("set/images").mkdir(parents=True)
    files = write_photos(Path("photos"), 8)
    rows = [f"{file.stem},{file.parent.name}" for file in files]
    Path("set/labels.csv").write_text("\n".join(["id,label", *rows]))
    for file in files:
        file.rename(Path("set/images", file.name))
    assert head.decode(path, source=source).classes == ["blue", "red"]
    assert head.fetched == []


def test_masks_are_told_by_a_sample(head):
    for file in write_photos(Path("set"), 8):
        Image.new("L", (120, 120)).save(file.with_name(f"{file.stem}_mask.png"))
    assert len(head.decode().splits) == 8
    assert all(name.endswith("_mask.png") for name in head.fetched)


@pytest.mark.parametrize("is_a_copy", [True, False])
def test_a_folder_with_the_same_names_is_a_second_copy_only_if_its_files_are_equal(head, is_a_copy):
    write_photos(Path("set"), 4)
    write_photos(Path("set/again"), 4, side=120 if is_a_copy else 100)
    notes = head.decode(layout="CLASS").audit.notes
    assert any("a second copy" in note for note in notes) == is_a_copy


def test_the_ranges_of_bands_come_from_the_real_files(head):
    values = np.random.default_rng(0).integers(4000, size=(6, 16, 16, 4), dtype=np.uint16)
    for index, image in enumerate(values):
        Path(f"set/{index % 2}").mkdir(parents=True, exist_ok=True)
        layout = {"photometric": "minisblack", "planarconfig": "contig"}
        tifffile.imwrite(f"set/{index % 2}/{index}.tif", image, **layout)
    assert len(head.decode(size=None).reading.band_ranges) == 4


@pytest.mark.parametrize(
    ("suffix", "count", "fetched", "uses_nodes"),
    [("jpg", 7, 0, True), ("jpg", 6, 6, False), ("png", 7, 7, True)],
)
def test_the_head_fetches_the_pictures_of_a_raw_entry_once(
    head, monkeypatch, suffix, count, fetched, uses_nodes
):
    monkeypatch.setattr(entry_writer, "_MOST_RAW_BYTES", 6 * 96 * 96 * 3)
    write_photos(Path("set"), count, suffix)
    head.decode(cache="auto")
    assert (len(head.fetched), bool(head.tasks)) == (fetched, uses_nodes)


def test_the_head_fetches_what_no_node_can_read(head):
    write_photos(Path("set"), 6)
    head.run = lambda tasks: [None] * len(tasks)
    head.decode()
    assert len(head.fetched) == 6


def test_a_picture_that_cannot_be_fetched_is_never_skipped_as_unreadable(head, s3):
    first, *_ = write_photos(Path("set"), 6)

    def after_a_deletion(tasks):
        s3.delete_object(Bucket="lab", Key=f"{head.prefix}/{first}")
        return Head.run(head, tasks)

    head.run = after_a_deletion
    with pytest.raises(InputError, match=f"s3://lab/{head.prefix}/{first}"):
        head.decode(skip_unreadable=True)
