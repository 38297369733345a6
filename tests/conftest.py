import os

import pytest
from hypothesis import settings

# Tests run side by side, and threads that spin while they wait would starve each other.
os.environ["OMP_WAIT_POLICY"] = "passive"
# Some tests import ONNX Runtime themselves, as a user of an export would.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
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


@pytest.fixture(autouse=True)
def hub_cache(request, tmp_path, monkeypatch):
    """Unless a test is marked online, it has no pretrained weights and cannot download any."""
    if request.node.get_closest_marker("online"):
        return None
    for name, value in {"HF_HUB_CACHE": str(tmp_path / "hub-cache"), "HF_HUB_OFFLINE": "1"}.items():
        monkeypatch.setenv(name, value)
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
    return tmp_path / "hub-cache"


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    """The `model` of a small transformer of three blocks, which is pretrained here on MNIST."""
    from helpers import trained
    from safetensors.torch import save_file

    args = {"embed_dim": 32, "depth": 3, "num_heads": 2, "img_size": 28, "patch_size": 7}
    model = {"backbone": "timm/test_vit", "input_size": 28, "args": args}
    settings = {"data.limit": 4000, "data.validation": 0.02, "train.optimizer": "muon"}
    trainer = trained({"model": {**model, "pretrained": False}, **settings})
    file = tmp_path_factory.mktemp("weights") / "vit.safetensors"
    weights = trainer.model.backbone.state_dict()
    save_file({name: each.contiguous() for name, each in weights.items()}, file)
    scaling = {"mean": trainer.factory.data.mean * 3, "std": trainer.factory.data.std * 3}
    return {**model, "args": {**args, "pretrained_cfg_overlay": {"file": str(file), **scaling}}}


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
    with_ray = {
        "doctor",
        "privacy",
        "ray_train",
        "recipes",
        "s3",
        "search",
        "stored_runs",
        "sweep_on_ray",
    }
    for item in items:
        topic = item.path.stem.removeprefix("test_")
        item.add_marker(pytest.mark.xdist_group("ray" if topic in with_ray else topic))
