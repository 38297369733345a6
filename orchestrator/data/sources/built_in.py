"""Finds, downloads and reads the built-in datasets."""

import string
import tarfile
import zlib
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from http.client import HTTPException
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.data.downloads import downloading
from orchestrator.data.images import SPLITS, LabelledImages, SourceContents, SourcePart, numbered
from orchestrator.data.sources.idx import read_labelled
from orchestrator.data.sources.npz import as_labels
from orchestrator.errors import InputError, SpecError
from orchestrator.spec.data import DataSpec

BUNDLED = {"mnist": Path(__file__).parents[1] / "mnist"}


@dataclass(frozen=True)
class PublishedDataset:
    """Holds a published dataset in its published splits."""

    classes: list[str]
    train: LabelledImages
    test: LabelledImages


@dataclass(frozen=True)
class BuiltInSource(ABC):
    """Knows the files of one built-in dataset. A subclass reads one file format."""

    torchvision_name: str

    @property
    def torchvision_class(self) -> Any:
        """Returns the torchvision dataset that can download the files."""
        from torchvision import datasets  # Slow to import, and most runs never need it.

        return getattr(datasets, self.torchvision_name)

    @abstractmethod
    def find(self, root: Path) -> list[Path]:
        """Returns the source's files under `root`, or none unless all are there."""

    @abstractmethod
    def decode(self, files: list[Path], scratch: Path) -> PublishedDataset:
        """Reads what `find` found, writing only under `scratch`."""

    @abstractmethod
    def wanted(self) -> str:
        """Tells the user which files to fetch by hand, and from where."""

    def download(self, root: Path) -> None:
        """Downloads the files into `root`."""
        self.torchvision_class(root, download=True)


@dataclass(frozen=True)
class IdxSource(BuiltInSource):
    """Reads MNIST, or a relative in the same IDX files."""

    classes: list[str]
    stems: tuple[str, str] = ("train", "t10k")

    @property
    def names(self) -> list[str]:
        """Returns the names of the four files."""
        contents = ("images-idx3", "labels-idx1")
        return [f"{stem}-{content}-ubyte" for stem in self.stems for content in contents]

    def find(self, root: Path) -> list[Path]:
        for folder in (root / self.torchvision_name / "raw", root / "raw", root / "gzip", root):
            files = [_first_file(folder, name) for name in self.names]
            if all(files):
                self._refuse_sibling(folder)
                return [file for file in files if file]
        return []

    def decode(self, files: list[Path], scratch: Path) -> PublishedDataset:
        return PublishedDataset(self.classes, read_labelled(*files[:2]), read_labelled(*files[2:]))

    def wanted(self) -> str:
        names = ", ".join(f"{name}.gz" for name in self.names)
        return f"{names} from {self.torchvision_class.mirrors[0]}"

    def _refuse_sibling(self, folder: Path) -> None:
        """MNIST and its relatives share file names, so only the folder tells them apart."""
        owner = folder.parent.name if folder.name == "raw" else folder.name
        if owner in {"MNIST", "FashionMNIST", "KMNIST"} - {self.torchvision_name}:
            raise InputError(f"{folder} holds {owner}, not {self.torchvision_name}")


@dataclass(frozen=True)
class EmnistSource(IdxSource):
    """Reads one of EMNIST's splits, whose images are stored on their side."""

    part: str = field(kw_only=True)

    def decode(self, files: list[Path], scratch: Path) -> PublishedDataset:
        stored = super().decode(files, scratch)
        # The images are stored transposed, and the letters are numbered from 1.
        first_label = 1 if self.part == "letters" else 0
        train, test = (
            LabelledImages(np.asarray(split.images).swapaxes(1, 2), split.labels - first_label)
            for split in (stored.train, stored.test)
        )
        return PublishedDataset(self.classes, train, test)

    def wanted(self) -> str:
        return f"emnist-{self.part}-*.gz out of {self.torchvision_class.url}"

    def download(self, root: Path) -> None:
        self.torchvision_class(root, split=self.part, download=True)


@dataclass(frozen=True)
class CifarSource(BuiltInSource):
    """Reads the Python version of CIFAR-10 or CIFAR-100."""

    archive: str
    folder: str

    def find(self, root: Path) -> list[Path]:
        for folder in (root / self.folder, root):
            if folder.name == self.folder and folder.is_dir():
                return sorted(folder.iterdir())
        return [root / self.archive] if (root / self.archive).is_file() else []

    def decode(self, files: list[Path], scratch: Path) -> PublishedDataset:
        from torchvision.datasets.utils import extract_archive

        root = files[0].parent.parent
        if files[0].name == self.archive:
            root = Path(extract_archive(files[0], scratch))
        # These files are pickles; torchvision opens them only if their checksums are right.
        train, test = (self.torchvision_class(root, train=is_train) for is_train in (True, False))
        splits = (
            LabelledImages(each.data, np.array(each.targets, np.int64)) for each in (train, test)
        )
        return PublishedDataset(train.classes, *splits)

    def wanted(self) -> str:
        return f"{self.archive} from {self.torchvision_class.url}"


@dataclass(frozen=True)
class SvhnSource(BuiltInSource):
    """Reads the two MATLAB files of SVHN."""

    def find(self, root: Path) -> list[Path]:
        files = [root / "train_32x32.mat", root / "test_32x32.mat"]
        return files if all(file.is_file() for file in files) else []

    def decode(self, files: list[Path], scratch: Path) -> PublishedDataset:
        read = (self.torchvision_class(files[0].parent, split) for split in ("train", "test"))
        splits = (LabelledImages(each.data.transpose(0, 2, 3, 1), each.labels) for each in read)
        return PublishedDataset(list(string.digits), *splits)

    def wanted(self) -> str:
        return " and ".join(self.torchvision_class.split_list[s][0] for s in ("train", "test"))

    def download(self, root: Path) -> None:
        for split in ("train", "test"):
            self.torchvision_class(root, split, download=True)


def _first_file(folder: Path, name: str) -> Path | None:
    # Some archivers and mirrors spell the name with a dot before idx.
    spellings = (name, f"{name}.gz", name.replace("-idx", ".idx"))
    return next((folder / each for each in spellings if (folder / each).is_file()), None)


def _emnist(part: str, classes: str) -> EmnistSource:
    stems = (f"emnist-{part}-train", f"emnist-{part}-test")
    return EmnistSource("EMNIST", list(classes), stems, part=part)


_CLOTHES = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"
_HIRAGANA = "o,ki,su,tsu,na,ha,ma,ya,re,wo"
_DIGITS_AND_CAPITALS = string.digits + string.ascii_uppercase
_MERGED_CASES = _DIGITS_AND_CAPITALS + "abdefghnqrt"

SOURCES: dict[str, BuiltInSource] = {
    "mnist": IdxSource("MNIST", list(string.digits)),
    "fashion_mnist": IdxSource("FashionMNIST", _CLOTHES.split(",")),
    "kmnist": IdxSource("KMNIST", _HIRAGANA.split(",")),
    "emnist": _emnist("balanced", _MERGED_CASES),
    "emnist_byclass": _emnist("byclass", _DIGITS_AND_CAPITALS + string.ascii_lowercase),
    "emnist_bymerge": _emnist("bymerge", _MERGED_CASES),
    "emnist_digits": _emnist("digits", string.digits),
    "emnist_letters": _emnist("letters", string.ascii_lowercase),
    "emnist_mnist": _emnist("mnist", string.digits),
    "cifar10": CifarSource("CIFAR10", "cifar-10-python.tar.gz", "cifar-10-batches-py"),
    "cifar100": CifarSource("CIFAR100", "cifar-100-python.tar.gz", "cifar-100-python"),
    "svhn": SvhnSource("SVHN"),
}


def built_in_files(data: DataSpec) -> list[Path]:
    """Returns the source's files on this machine, or none if it is to be downloaded."""
    root = Path(data.path) if data.path else BUNDLED.get(data.source)
    if root is None:
        return []
    if not root.is_dir():
        raise SpecError("data.path", f"there is no folder {root}")
    source = SOURCES[data.source]
    if files := source.find(root):
        return files
    raise SpecError("data.path", f"{root} lacks {data.source}. Put there: {source.wanted()}")


def read_built_in(data: DataSpec, files: list[Path], scratch: Path) -> SourceContents:
    """Reads a built-in dataset from `files`, or downloads it into `scratch` first."""
    files = files or _download(data, scratch)
    try:
        decoded = SOURCES[data.source].decode(files, scratch)
    except (RuntimeError, EOFError, tarfile.TarError, zlib.error):
        raise InputError(
            f"the {data.source} files in {files[0].parent} are damaged or incomplete. "
            f"Fetch them again: {SOURCES[data.source].wanted()}"
        ) from None
    what, train, test = f"{data.source} in {files[0].parent}", decoded.train, decoded.test
    parts = [
        SourcePart(
            split,
            np.asarray(each.images),
            as_labels(each.labels, decoded.classes, what),
            numbered(split, len(each.labels)),
        )
        for split, each in zip(SPLITS, (train, test), strict=False)
    ]
    return SourceContents(parts, decoded.classes)


def _download(data: DataSpec, root: Path) -> list[Path]:
    source = SOURCES[data.source]
    try:
        with downloading():
            source.download(root)
    except (OSError, RuntimeError, HTTPException) as error:
        reason = str(error).strip().splitlines()[-1]
        raise InputError(
            f"cannot download {data.source}: {reason}\n"
            f"Fetch {source.wanted()}\n"
            f"Put the files in any folder, and name that folder in data.path."
        ) from None
    return source.find(root)
