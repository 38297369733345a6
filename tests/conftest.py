import os

import pytest
from hypothesis import settings

# Tests run side by side, and threads that spin while they wait would starve each other.
os.environ["OMP_WAIT_POLICY"] = "passive"
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite("helpers")


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ORCHESTRATOR_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def user_state(tmp_path_factory):
    """Keeps the record of trusted code out of the real home folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ORCHESTRATOR_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Two Rays at once would crawl on a small machine, so their tests take turns."""
    with_ray = {"privacy", "ray_jobs", "ray_train", "recipes", "s3", "search", "stored_runs"}
    for item in items:
        topic = item.path.stem.removeprefix("test_")
        item.add_marker(pytest.mark.xdist_group("ray" if topic in with_ray else topic))
