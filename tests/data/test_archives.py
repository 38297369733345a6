"""Zip and tar files: what they may hold, what is refused, and their place in the cache."""

import io
import shutil
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import write_idx_set
from packed import (
    COLOURS,
    SMALL_MODEL,
    class_folders,
    counts,
    data_spec,
    made,
    offered,
    png,
    read,
    samples,
    write_archive,
    write_parquet,
)

from orchestrator import InputError, check, clear_cache, list_cache
from orchestrator.data.cache_folder import filling
from orchestrator.data.dataset import load_dataset
from orchestrator.data.sources.packed import unpacking
from orchestrator.errors import AmbiguousError

pytestmark = pytest.mark.usefixtures("empty_cache")


def zipped(files):
    return write_archive("scratch/inner.zip", files).read_bytes()


def files_in(folder):
    files = filter(Path.is_file, Path(folder).rglob("*"))
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


@pytest.mark.parametrize("suffix", ["zip", "tar", "tar.gz", "tgz", "tar.bz2", "tar.xz"])
def test_an_archive_is_read_as_the_folder_in_it(suffix):
    files = class_folders(range(9), "set/train/") | class_folders(range(9, 12), "set/test/")
    clutter = {"__MACOSX/set/._0.png": b"x", "set/.DS_Store": b"x", "set/notes.pdf": b"x"}
    contents = read(write_archive(f"downloads/photos.{suffix}", files | clutter))
    assert counts(contents) == {"train": 9, "test": 3}
    assert f"photos.{suffix}/set/test/red/9.png" in [n for p in contents.parts for n in p.names]
    assert [each.name for each in Path("downloads").iterdir()] == [f"photos.{suffix}"]


def test_names_are_read_as_windows_and_macos_write_them():
    content = zipped({"cafXX\\0.png": png(0), "tea\\1.png": png(1)})
    for name in ("café".encode(), "cafés".encode("cp437")):
        Path("a.zip").write_bytes(content.replace(b"cafXX", name))
        assert [label[:4] for label in read("a.zip").labels()] == ["café", "tea"]


@pytest.mark.parametrize("inner", ["", "train/"])
def test_archives_may_lie_in_an_archive_or_in_a_folder(inner):
    rows = "".join(f"{index}.png,{COLOURS[index % 3]}\n" for index in range(9))
    files = {
        "train.zip": zipped({f"{inner}{index}.png": png(index) for index in range(9)}),
        "test.zip": zipped({f"test/{index}.png": png(index) for index in range(20, 23)}),
        "metadata.csv": f"file_name,label\n{rows}".encode(),
    }
    for name, content in files.items():
        made(f"download/{name}").write_bytes(content)
    for path in ("download", write_archive("kaggle.zip", files)):
        assert counts(read(path)) == {"train": 9}
    assert files_in("download") == files


def test_a_cache_inside_the_folder_is_not_taken_for_data(monkeypatch):
    monkeypatch.setenv("ORCHESTRATOR_CACHE", "download/cache")
    write_archive("download/train.zip", class_folders(range(6)))
    assert [counts(read("download")) for _ in range(2)] == [{"train": 6}] * 2


def test_an_archive_is_split_and_audited_as_its_folder_is():
    files = class_folders(range(30))
    for name, content in files.items():
        made(f"photos/{name}").write_bytes(content)
    copies = {f"old/{index}.png": png(index) for index in range(6)}
    with pytest.raises(AmbiguousError, match="in other classes too") as error:
        load_dataset(data_spec(write_archive("photos.zip", files | copies)))
    packed = load_dataset(data_spec("photos.zip", offered(error)[0]))
    assert np.array_equal(packed.splits(), load_dataset(data_spec("photos")).splits())


def test_a_backup_beside_pictures_is_not_unpacked():
    for name, content in class_folders(range(3), "photos/").items():
        made(name).write_bytes(content)
    write_archive("photos/backup.zip", class_folders(range(9)))
    assert data_spec("photos").source == "folder"


def test_an_archive_may_hold_parquet_files_or_shards():
    for config, size in (("large", 6), ("small", 3)):
        write_parquet(f"hub/repo/{config}/train.parquet", range(size))
    with pytest.raises(AmbiguousError, match=r"hub\.zip has 2 sets") as error:
        read(write_archive("hub.zip", files_in("hub")))
    assert [counts(read("hub.zip", each))["train"] for each in offered(error)] == [6, 3, 9]
    assert len(list_cache()) == 1
    write_archive("set/train-0.tar", samples(range(6)))
    assert counts(read(write_archive("set.zip", files_in("set")))) == {"train": 6}


def test_an_archive_may_hold_arrays():
    images, labels = write_idx_set(Path("idx/raw"))
    contents = read(write_archive("idx.tgz", files_in("idx")))
    assert [len(contents.labels(split)) for split in ("train", "test")] == [40, 40]
    for name in ("train", "test"):
        np.savez(made(f"npz/{name}.npz"), x=images, y=labels)
    contents = read(write_archive("npz.zip", files_in("npz")))
    assert [part.split for part in contents.parts] == ["train", "test"]
    assert np.array_equal(contents.parts[1].images[..., 0], images)


def test_an_archive_may_hold_tables_of_pixels():
    pixels = "pixel0,pixel1,pixel2,pixel3"
    files = {
        "train.csv": f"label,{pixels}\na,0,1,2,3\nb,9,9,9,255\n",
        "test.csv": f"{pixels}\n0,1,2,4\n",
        "sample_submission.csv": "ImageId,Label\n1,0\n",
    }
    contents = read(write_archive("digits.zip", files))
    assert (contents.labels(), contents.parts[0].names[0]) == (["a", "b"], "digits.zip/train.csv:2")
    assert "Left out, as unlabelled: test.csv." in contents.notes
    write_archive("two.zip", {"a.csv": files["train.csv"], "b.csv": f"label,{pixels}\nc,0,1,2,3"})
    with pytest.raises(AmbiguousError) as error:
        read("two.zip")
    assert [read("two.zip", each).labels() for each in offered(error)] == [["a", "b"], ["c"]]


def test_errors_name_the_archive_and_never_the_cache(empty_cache):
    write_archive("bad.zip", class_folders(range(9)) | {"red/torn.png": b"no picture"})
    write_archive("empty.zip", {"notes.pdf": b""})
    write_archive("nested.zip", {"train.zip": b"no archive"})
    for path, message in {
        "bad.zip": "bad.zip/red/torn.png: not a picture",
        "empty.zip": "empty.zip holds no pictures",
        "nested.zip": "nested.zip/train.zip is damaged",
    }.items():
        with pytest.raises(InputError, match=message) as error:
            check(path, overrides=SMALL_MODEL)
        assert str(empty_cache) not in str(error.value)


@pytest.mark.parametrize("suffix", ["zip", "tar.gz"])
def test_no_file_is_written_outside_the_cache(suffix, tmp_path):
    with pytest.raises(InputError, match="lies outside the archive"):
        read(write_archive(f"up.{suffix}", {"../" * 5 + "escaped.png": png(0)}))
    assert list_cache() == []
    files = class_folders(range(3), f"{tmp_path}/absolute/")
    assert counts(read(write_archive(f"absolute.{suffix}", files))) == {"train": 3}
    assert not Path("absolute").exists()


def test_links_and_devices_are_refused():
    for kind in (tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.CHRTYPE, tarfile.FIFOTYPE):
        with tarfile.open("a.tar", "w") as archive:
            member = tarfile.TarInfo("red/0.png")
            member.type, member.linkname = kind, "elsewhere"
            archive.addfile(member)
        with pytest.raises(InputError, match="is a link or a device"):
            read("a.tar")
    with zipfile.ZipFile("a.zip", "w") as archive:
        (link := zipfile.ZipInfo("red/0.png")).external_attr = 0o120777 << 16
        archive.writestr(link, "elsewhere")
    with pytest.raises(InputError, match="is a link or a device"):
        read("a.zip")


@pytest.mark.parametrize("suffix", ["zip", "tar.gz"])
def test_the_limits_are_enforced(suffix, monkeypatch):
    path = write_archive(f"a.{suffix}", class_folders(range(6)) | {"zeros": bytes(10**7)})
    for limit, value, message in [
        ("MAX_FILES", 5, "more than 5 files"),
        ("MAX_BYTES", 10**6, "more than 0 GB"),
        ("_HARMLESS_BYTES", 10**6, "more than 200 times its size"),
        ("MAX_DEPTH", 1, "more than 1 folders deep"),
    ]:
        with monkeypatch.context() as patch, pytest.raises(InputError, match=message):  # noqa: PT012
            patch.setattr(unpacking, limit, value)
            read(path)
    usage = shutil.disk_usage(".")._replace(free=10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(InputError, match="has 1 MB free"):
        read(path)
    assert list_cache() == []


def test_a_huge_member_and_endless_nesting_are_refused_at_once():
    (member := tarfile.TarInfo("huge")).size = 10**11
    Path("huge.tar").write_bytes(member.tobuf())
    with pytest.raises(InputError, match="times its size"):
        read("huge.tar")
    content = zipped(class_folders(range(3)))
    for _ in range(3):
        content = zipped({"inner.zip": content})
    Path("deep.zip").write_bytes(content)
    with pytest.raises(InputError, match="archives more than 3 deep"):
        read("deep.zip")


@pytest.mark.parametrize("suffix", ["zip", "tar.gz", "tar.bz2", "tar.xz"])
def test_damage_is_refused(suffix):
    whole = write_archive(path := Path(f"a.{suffix}"), class_folders(range(30))).read_bytes()
    third = len(whole) // 3
    flipped = whole[:third] + bytes(300) + whole[third + 300 :]
    for content in (b"", b"<html>Sign in</html>", whole[:third], whole[:-6], flipped):
        path.write_bytes(content)
        with pytest.raises(InputError, match="is damaged, cut short or not a"):
            read(path)


def test_what_cannot_be_unpacked_here_says_so():
    Path("a.7z").write_bytes(b"7z")
    with pytest.raises(InputError, match="only zip and tar files can be read"):
        read("a.7z")
    for key, value, message in (("flag_bits", 1, "encrypted"), ("compress_type", 9, "supported")):
        with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
            archive.writestr("red/0.png", png(0))
            setattr(archive.infolist()[0], key, value)
        Path("a.zip").write_bytes(content.getvalue())
        with pytest.raises(InputError, match=message):
            read("a.zip")


def test_an_archive_is_unpacked_once_until_it_or_its_copy_changes(monkeypatch):
    unpack, calls = unpacking.Unpacker.unpack, []
    monkeypatch.setattr(unpacking.Unpacker, "unpack", lambda *a: calls.append(unpack(*a)))
    write_archive("a.zip", class_folders(range(9)))
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(read, ["a.zip"] * 3))
    assert (list(map(counts, found)), len(calls)) == ([{"train": 9}] * 3, 1)

    Path(found[0].parts[0].images[0]).unlink()
    assert (counts(read("a.zip")), len(calls)) == ({"train": 9}, 2)
    (entry,) = list_cache()
    next(entry.path.glob("*/receipt")).unlink()  # A kill leaves the files without their receipt.
    assert (counts(read("a.zip")), len(calls)) == ({"train": 9}, 3)
    assert counts(read(write_archive("a.zip", class_folders(range(20, 26))))) == {"train": 6}
    assert len(list(entry.path.rglob("*.png"))) == 6
    assert [each.source for each in list_cache()] == [f"{Path('a.zip').resolve()} (unpacked)"]


def test_clearing_spares_unpacked_pictures_only_while_some_are_decoded(empty_cache):
    read(write_archive("a.zip", class_folders(range(3))))
    with filling(empty_cache / f"archive-{'0' * 16}"):
        clear_cache()
    assert len(list_cache()) == 1
    clear_cache()
    assert list_cache() == []
