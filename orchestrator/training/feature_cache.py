"""Keeps what frozen layers give for each image, for all epochs, trials and runs on a machine.

Each set of layers has a folder in the cache. Its files are written once and never changed, so
processes share them without a lock, and a file that is evicted stays readable where it is open.
"""

import os
import secrets
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from orchestrator.data.cache import FEATURES
from orchestrator.data.cache_folder import cache_root, entry_key
from orchestrator.errors import InputError, WriteError
from orchestrator.training.checkpoints import read_tensors, write_tensors

LIMIT_VARIABLE = "ORCHESTRATOR_FEATURE_CACHE_GB"
_DEFAULT_GB = 10
_FILE_BYTES = 1 << 26


def size_limit() -> int:
    """Return the most bytes that all cached features may take, and at most half the free disk."""
    try:
        limit = int(float(text := os.environ.get(LIMIT_VARIABLE) or _DEFAULT_GB) * 1e9)
    except (ValueError, OverflowError):
        raise InputError(f"{LIMIT_VARIABLE} must be a number of gigabytes, not '{text}'") from None
    cache_root().mkdir(parents=True, exist_ok=True)
    used = sum(size for _, size, _ in _files())
    return min(limit, (used + shutil.disk_usage(cache_root()).free) // 2)


class FeatureCache:
    """Maps an image's fingerprint to the output of the layers that `key` identifies."""

    def __init__(self, key: str) -> None:
        self.folder = cache_root() / entry_key(FEATURES, key)
        self.features: dict[int, Tensor] = {}
        self.unsaved: dict[int, Tensor] = {}
        self.unread: dict[int, Path] = {}
        for file in self.folder.glob("*.safetensors"):
            with suppress(SafetensorError, OSError), safe_open(file, "pt") as opened:
                self.unread |= dict.fromkeys(opened.get_tensor("fingerprints").tolist(), file)

    def __contains__(self, fingerprint: int) -> bool:
        if fingerprint not in self.features and (file := self.unread.pop(fingerprint, None)):
            self._read(file)
        return fingerprint in self.features

    def stack(self, fingerprints: Iterable[int]) -> Tensor:
        """Return the features of images that are in the cache, as one batch."""
        return torch.stack([self.features[each] for each in fingerprints])

    def add(self, fingerprints: list[int], features: Tensor) -> None:
        """Keep the features of new images. They reach the disk in large files, or with `save`."""
        added = dict(zip(fingerprints, features.cpu().contiguous(), strict=True))
        self.features |= added
        self.unsaved |= added
        if len(self.unsaved) * features[0].nbytes >= _FILE_BYTES:
            self.save()

    def save(self) -> None:
        """Write what is new. If the disk does not take it, it merely stays in memory."""
        fingerprints, self.unsaved = list(self.unsaved), {}
        if not fingerprints:
            return
        file = self.folder / f"{len(fingerprints)}-{secrets.token_hex(8)}.safetensors"
        tensors = {"fingerprints": torch.tensor(fingerprints), "features": self.stack(fingerprints)}
        with suppress(OSError, WriteError):
            self.folder.mkdir(parents=True, exist_ok=True)
            write_tensors(file, tensors, {}, durable=False)
            self._read(file)  # The system can drop a mapped file's pages when memory is short.
            _evict()

    def _read(self, file: Path) -> None:
        try:
            tensors, _ = read_tensors(file)
        except InputError:
            with suppress(OSError):
                file.unlink()  # It is damaged, and its features will be computed again.
            return
        fingerprints, features = tensors["fingerprints"].tolist(), tensors["features"]
        self.features |= zip(fingerprints, features, strict=True)
        with suppress(OSError):
            os.utime(file, (now := time.time(), now))  # The system's own stamps are coarse.


def _files() -> list[tuple[float, int, Path]]:
    """List each file's time of last use, its size and its path, with the latest use first."""
    found = []
    for file in cache_root().glob(f"{FEATURES}-*/*.safetensors"):
        with suppress(FileNotFoundError):  # Another process has just evicted it.
            found.append(((stat := file.stat()).st_mtime, stat.st_size, file))
    return sorted(found, reverse=True)


def _evict() -> None:
    room = size_limit()
    for _, size, file in _files():
        if (room := room - size) < 0:
            file.unlink(missing_ok=True)
