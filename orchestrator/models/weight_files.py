"""Finds and downloads the files of pretrained weights, and says how to supply them by hand."""

import hashlib
import io
import textwrap
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import requests
import torch

from orchestrator.data.decoding import OnProgress
from orchestrator.errors import MissingWeightsError, explain
from orchestrator.storage.files import atomic_write

_SILENCE_SECONDS = 30
_LONGEST_CAUSE = 100
_CHUNK_BYTES = _MEGABYTE = 10**6
_SAFETENSORS = "model.safetensors"


@dataclass(frozen=True)
class WeightsFile(ABC):
    """The pretrained weights of the network that a library knows by this `name`."""

    name: str

    @abstractmethod
    def is_at_hand(self) -> bool:
        """Tells whether the file is on this machine."""

    @abstractmethod
    def _download(self, on_progress: OnProgress) -> None: ...

    @abstractmethod
    def _megabytes(self) -> float: ...

    @abstractmethod
    def _how_to_supply(self) -> str: ...

    def download(self, on_progress: OnProgress) -> None:
        """Puts the file where its library looks for it, or raises `MissingWeightsError`."""
        try:
            self._download(on_progress)
        except Exception as error:  # Each library and each HTTP client has errors of its own.
            raise self.error(error) from None

    def error(self, cause: Exception) -> MissingWeightsError:
        """Builds the error that names the weights, their size, and the way to supply them."""
        size = ""
        with suppress(Exception):
            size = f" ({self._megabytes():,.0f} MB)"
        why = textwrap.shorten(explain(cause), _LONGEST_CAUSE).rstrip(".")
        return MissingWeightsError(
            f"cannot get the weights of {self.name}{size}: {why}. {self._how_to_supply()}"
        )

    def _report(self, on_progress: OnProgress, done: float, total: float) -> None:
        megabytes = round(done / _MEGABYTE), max(round(max(total, done) / _MEGABYTE), 1)
        on_progress(f"Downloading {self.name}, in MB", *megabytes)


class TorchvisionFile(WeightsFile):
    """A file in PyTorch's hub folder."""

    @property
    def weights(self) -> Any:
        """torchvision's description of the default weights."""
        import torchvision

        return torchvision.models.get_model_weights(self.name).DEFAULT

    @property
    def _path(self) -> Path:
        return Path(torch.hub.get_dir(), "checkpoints", self.weights.url.rpartition("/")[2])

    def is_at_hand(self) -> bool:
        return self._path.exists()

    def _download(self, on_progress: OnProgress) -> None:
        # PyTorch's own download shows progress only as a bar on standard error.
        self._path.parent.mkdir(parents=True, exist_ok=True)
        digest, done = hashlib.sha256(), 0
        with (
            requests.get(self.weights.url, stream=True, timeout=_SILENCE_SECONDS) as response,
            atomic_write(self._path) as draft,
            draft.open("wb") as file,
        ):
            response.raise_for_status()
            for chunk in response.iter_content(_CHUNK_BYTES):
                digest.update(chunk)
                done += file.write(chunk)
                self._report(on_progress, done, self._megabytes() * _MEGABYTE)
            if not digest.hexdigest().startswith(self._path.stem.rpartition("-")[2]):
                raise ValueError("the file does not match its checksum")

    def _megabytes(self) -> float:
        return float(self.weights.meta["_file_size"] * 2**20 / _MEGABYTE)

    def _how_to_supply(self) -> str:
        return f"Download {self.weights.url} elsewhere, and save it as {self._path}."


class TimmFile(WeightsFile):
    """A file in the cache of the Hugging Face Hub."""

    @property
    def _repository(self) -> str | None:
        import timm

        return getattr(timm.models.get_pretrained_cfg(self.name), "hf_hub_id", None)

    def is_at_hand(self) -> bool:
        return self.path() is not None

    def path(self) -> str | None:
        """Returns the file in the cache, without asking the Hub whether there is a newer one."""
        from huggingface_hub import try_to_load_from_cache

        found = self._repository and try_to_load_from_cache(self._repository, _SAFETENSORS)
        return found if isinstance(found, str) else None

    def _download(self, on_progress: OnProgress) -> None:
        import timm
        from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url
        from huggingface_hub.errors import RemoteEntryNotFoundError
        from tqdm import tqdm

        report = self._report

        class Bar(tqdm):  # type: ignore[misc]
            def __init__(self, *args: Any, **options: Any) -> None:
                super().__init__(total=options.get("total"), file=io.StringIO())

            def display(self, *args: Any, **options: Any) -> None:
                report(on_progress, self.n, self.total or 0)

        # timm knows what to do for the few networks whose weights are elsewhere.
        with suppress(RemoteEntryNotFoundError):
            if self._repository:
                # This fails at once without a network, where the download would retry for 23 s.
                url = hf_hub_url(self._repository, _SAFETENSORS)
                get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
                hf_hub_download(self._repository, _SAFETENSORS, tqdm_class=Bar)
                return
        timm.create_model(self.name, pretrained=True)

    def _megabytes(self) -> float:
        import timm

        with torch.device("meta"):
            network = timm.create_model(self.name)
        return sum(each.nbytes for each in network.state_dict().values()) / _MEGABYTE

    def _how_to_supply(self) -> str:
        from huggingface_hub.constants import HF_HUB_CACHE

        if not (repository := self._repository):
            return "timm has none on the Hugging Face Hub."
        folder = f"models--{repository.replace('/', '--')}"
        return (
            f"Run `hf download {repository} {_SAFETENSORS}` elsewhere, and copy the folder "
            f"{folder} from that machine's cache into {HF_HUB_CACHE}."
        )
