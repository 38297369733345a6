"""Compact cache entries: their pixels, their order, and shards that lie on shared storage."""

import io
import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from helpers import checkpoint_tensors, tiny
from smooth_photos import write_photos

from orchestrator import InputError, check, clear_cache, list_cache, resume, submit
from orchestrator.data import entry_writer, shard_decoding, shards
from orchestrator.data.cache import load_decoded, load_entry, publish
from orchestrator.data.dataset import split_up
from orchestrator.data.entry import read_fingerprints, read_identities
from orchestrator.data.loader import BatchLoader, BatchRecipe
from orchestrator.data.scaling import PixelScaler
from orchestrator.data.shard_decoding import Cluster
from orchestrator.launchers import job_package
from orchestrator.spec.data import DataSpec, Flip, Mix

pytestmark = pytest.mark.usefixtures("empty_cache")
PHOTOS = {"source": "folder", "path": "photos", "size": 96, "cache": "compact"}


def decoded(cluster=None, **changes):
    return load_decoded(DataSpec(**PHOTOS | changes), cluster=cluster)


def pixels(data):
    return data.pool.images[np.arange(len(data.splits))]


def is_compact(data):
    return isinstance(data.pool.images, shards.ShardedImages)


def on_nodes(tasks):
    return [pickle.loads(pickle.dumps(task)).run() for task in tasks]


def test_a_compact_entry_has_the_raw_ones_images_in_a_fraction_of_the_room():
    files = write_photos(Path("photos"), 40)
    shutil.copy(files[0], files[0].with_name("copy.jpg"))
    files[21].write_bytes(b"not a picture")
    with pytest.raises(InputError, match=rf"1 of the 41 pictures.*\n.*{files[21].name}: not a"):
        decoded()
    raw, compact = (decoded(cache=form, skip_unreadable=True) for form in ("raw", "compact"))
    assert np.abs(pixels(compact).astype(int) - pixels(raw)).mean(axis=(1, 2, 3)).max() < 3
    assert (compact.names(), compact.source_digest) == (raw.names(), raw.source_digest)
    assert np.array_equal(compact.groups, raw.groups)
    for field in ("fingerprint", "side", "is_lossy"):
        assert np.array_equal(read_identities(compact)[field], read_identities(raw)[field])
    assert compact.audit.model_copy(update={"notes": raw.audit.notes}) == raw.audit
    assert "cached as JPEG" in compact.audit.notes[-1]
    # Neither a run nor cached features may take one form for the other.
    assert compact.digest != raw.digest
    assert not np.isin(read_fingerprints(compact), read_fingerprints(raw)).any()
    small, large = sorted(each.size for each in list_cache())
    assert 4 * small < large


@pytest.mark.parametrize(
    ("suffix", "size", "count", "expected"),
    [("jpg", 96, 11, True), ("jpg", 96, 10, False), ("png", 96, 11, False), ("jpg", 95, 12, False)],
)
def test_only_a_large_set_of_photos_is_compact_unasked(monkeypatch, suffix, size, count, expected):
    monkeypatch.setattr(entry_writer, "_MOST_RAW_BYTES", 10 * 96 * 96 * 3)
    write_photos(Path("photos"), count, suffix)
    assert is_compact(decoded(cache="auto", size=size)) == expected


def test_bands_lose_nothing_grey_stays_grey_and_arrays_are_refused():
    values = np.random.default_rng(0).integers(256, size=(8, 16, 16, 5), dtype=np.uint8)
    for index, image in enumerate(values):
        Path(f"bands/{index // 4}").mkdir(parents=True, exist_ok=True)
        layout = {"photometric": "minisblack", "planarconfig": "contig"}
        tifffile.imwrite(f"bands/{index // 4}/{index}.tif", image, **layout)
    assert np.array_equal(pixels(decoded(path="bands", size=None)), values)
    write_photos(Path("photos"), 8)
    grey, raw = (pixels(decoded(channels=1, cache=form)) for form in ("compact", "raw"))
    assert np.abs(grey.astype(int) - raw).mean() < 2
    np.savez("arrays.npz", x=values, y=np.arange(8) % 2)
    with pytest.raises(InputError, match="compact is for picture files"):
        decoded(source="npz", path="arrays.npz")
    with pytest.raises(InputError, match="always cached raw"):
        check(tiny({"data.cache": "compact"}))


def test_batches_are_those_of_the_same_pixels_in_an_array():
    write_photos(Path("photos"), 60)
    split = split_up(compact := decoded(), DataSpec(**PHOTOS)).train
    plain = type(split)(type(split.pool)(pixels(compact), split.pool.labels), split.rows)
    transforms, scaler = [Flip(), Mix(kind="mixup")], PixelScaler("unit", [0], [1])
    recipe = BatchRecipe(8, transforms, scaler, torch.float32, lambda y: torch.eye(2)[y])
    ours, expected = (
        list(BatchLoader(each, torch.device("cpu"), 1, 2).shuffled(recipe, (3,), skip=1))
        for each in (split, plain)
    )
    assert len(ours) == 6
    assert all(torch.equal(a.images, b.images) for a, b in zip(ours, expected, strict=True))


def test_a_run_resumes_exactly_without_its_cache_and_knows_the_pictures_it_has_seen(monkeypatch):
    files = write_photos(Path("photos"), 60)
    spec = tiny({"data": PHOTOS, "train.epochs": 1})
    run = submit(spec, out="run")
    shutil.copytree("run", "twin")
    resume("twin", epochs=2)
    clear_cache()
    write_photos(Path("photos"), 70)
    with monkeypatch.context() as patch:
        patch.setattr(shards, "jpeg_quality", lambda shape: 50)
        with pytest.raises(InputError, match="compresses the pictures to other bytes"):
            resume("run", epochs=2)
    run = resume("run", epochs=2)
    ours, expected = checkpoint_tensors("run"), checkpoint_tensors("twin")
    assert all(torch.equal(ours[name], expected[name]) for name in expected)
    assert run.evaluate().confusion == run.result.test.confusion
    assert run.report().exists()
    shutil.copytree("photos", "more")
    assert run.evaluate("more").left_out == 54
    later = submit(tiny({"data": PHOTOS, "model": {"from_run": "run"}, "train.epochs": 1}))
    assert later.result.status == "finished"
    clear_cache()
    files[0].unlink()
    with pytest.raises(InputError, match="it lacks 1 of the run's 60 images"):
        resume("run", epochs=3)


def test_a_node_fetches_only_what_it_reads_and_keeps_no_more_than_its_limit(monkeypatch):
    write_photos(Path("photos"), 64)
    head = decoded(Cluster(shared := Path("shared").absolute(), on_nodes))
    assert not list(head.folder.glob("*.shard"))
    publish(head.folder, shared)
    monkeypatch.setenv("ORCHESTRATOR_CACHE", "alone")
    alone = decoded()
    assert alone.digest == head.digest

    monkeypatch.setenv("ORCHESTRATOR_CACHE", "node")
    monkeypatch.setenv(shards.LIMIT_VARIABLE, "0.00005")
    node, read_range, fetched = load_entry(head.folder.name, shared), shards.read_range, []

    def counted(file, offset, size):
        fetched.extend([size] * file.is_relative_to(shared))
        return read_range(file, offset, size)

    monkeypatch.setattr(shards, "read_range", counted)
    for _ in range(2):
        assert np.array_equal(node.pool.images[np.array([40, 3])], pixels(alone)[[40, 3]])
    assert sorted(fetched) == sorted(node.pool.images.table["size"][[40, 3]])
    for row in range(64):
        node.pool.images[np.array([row])]
    assert 40_000 < (node.folder / "fetched").stat().st_blocks * 512 < 60_000
    assert np.array_equal(pixels(node), pixels(alone))


def test_a_damaged_shard_is_named_and_made_again_once_it_is_deleted():
    write_photos(Path("photos"), 40)
    cluster = Cluster(Path("shared").absolute(), on_nodes)
    before = pixels(decoded(cluster))
    shard = next(Path("shared").glob("*/*.shard"))
    shard.write_bytes(shard.read_bytes()[:-1] + b"!")
    (decoded(cluster).folder / "fetched").unlink()
    with pytest.raises(InputError, match=f"{shard.name} is damaged. Delete it"):
        pixels(decoded(cluster))
    shard.unlink()
    assert np.array_equal(pixels(decoded(cluster)), before)


def test_the_head_decodes_the_shards_whose_files_a_node_lacks_or_has_otherwise():
    files = write_photos(Path("photos"), 96)
    expected, results = decoded(), []
    clear_cache()

    def with_other_files(tasks):
        files[0].rename("first")
        files[-1].rename("last")
        shutil.copy(files[1], files[-1])
        results.extend(map(shard_decoding.NodeTask.run, tasks))
        Path("first").rename(files[0])
        Path("last").replace(files[-1])
        return results

    assert decoded(Cluster(Path("shared"), with_other_files)).digest == expected.digest
    assert [each is None for each in results].count(True) == 2


def test_a_job_takes_the_shards_along():
    write_photos(Path("photos"), 20)
    expected = pixels(sent := decoded())
    zipfile.ZipFile(io.BytesIO(job_package._compressed(sent, room=10**8))).extractall("package")
    clear_cache()
    arrived = load_entry(sent.folder.name, Path("package"), with_shards=True)
    shutil.rmtree("package")
    assert np.array_equal(pixels(arrived), expected)
