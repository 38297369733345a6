"""Unpacks zip and tar files, with limits, and without ever writing outside the target."""

import errno
import lzma
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Self

from orchestrator.data.cache_folder import require_free_space
from orchestrator.errors import InputError, one_line

MAX_BYTES = 10**12
MAX_FILES = 5_000_000
MAX_RATIO = 200
MAX_DEPTH = 64
# A small archive may well pass the ratio, as with blank pictures, and can do no harm.
_HARMLESS_BYTES = 250 * 10**6
_DISK_BLOCK = 4096
_BYTES_BETWEEN_DISK_CHECKS = 1 << 24

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
_UNSUPPORTED = (".7z", ".rar", ".tar.zst")
_SUFFIXES = (".zip", *TAR_SUFFIXES, *_UNSUPPORTED)
_ENCRYPTED_FLAG = 1
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, ValueError)
_BAD_NAMES = (errno.EEXIST, errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG)


def is_archive(name: str) -> bool:
    """Tells by its ending whether a file is an archive, even one that cannot be unpacked here."""
    return name.lower().endswith(_SUFFIXES)


def archive_stem(name: str) -> str:
    """Returns `photos` for `photos.tar.gz`."""
    return next(name[: -len(suffix)] for suffix in _SUFFIXES if name.lower().endswith(suffix))


def damaged(file: Path, kind: str, cause: object) -> InputError:
    """Builds the error for a file that its library cannot read."""
    with file.open("rb") as opened:
        if opened.read(64).startswith(b"version https://git-lfs"):
            return InputError(f"{file} is only a Git LFS pointer; fetch it with git lfs pull")
    reason = one_line(str(cause).partition("\n")[0].rstrip(":"))
    return InputError(f"{file} is damaged, cut short or not {kind}: {reason}")


@contextmanager
def opened_tar(file: Path) -> Iterator[tarfile.TarFile]:
    """Opens a tar file, compressed or not, and explains any damage that the block runs into."""
    with _explained(file, "a tar file"), tarfile.open(file, tarinfo=_StrictTarInfo) as archive:
        yield archive


def tar_members(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    """Yields the members without keeping them all in memory, as iterating a `TarFile` does."""
    while member := archive.next():
        yield member
        archive.members.clear()  # type: ignore[attr-defined]


class Unpacker:
    """Unpacks some archives, and those inside them, under one set of limits."""

    def __init__(self, source: Path, packed_bytes: int) -> None:
        self.source, self.packed_bytes = source, packed_bytes
        self.files = self.bytes = self.bytes_with_room = 0

    def unpack(self, file: Path, target: Path) -> None:
        """Writes an archive's files under `target`."""
        if file.name.lower().endswith(_UNSUPPORTED):
            raise InputError(f"{file}: only zip and tar files can be read; unpack it yourself")
        target.mkdir(parents=True, exist_ok=True)
        (self._unzip if file.name.lower().endswith(".zip") else self._untar)(file, target)

    def copy(self, file: Path, target: Path) -> None:
        """Copies a file that lies beside the archives, such as their table of labels."""
        target.parent.mkdir(parents=True, exist_ok=True)
        self._count(file.stat().st_size, target.parent)
        shutil.copyfile(file, target)

    def _unzip(self, file: Path, target: Path) -> None:
        with _explained(file, "a zip file"), _opened_zip(file) as archive:
            members = []
            # A zip file has a directory, so it can be refused before anything is written.
            for member in archive.infolist():
                member.filename = member.filename.replace("\\", "/")  # PowerShell writes those.
                if member.flag_bits & _ENCRYPTED_FLAG:
                    raise InputError(f"{file} is encrypted; unpack it yourself with its password")
                is_regular = not stat.S_ISLNK(member.external_attr >> 16)
                if not member.is_dir() and _is_wanted(file, member.filename, is_regular):
                    self._count(member.file_size, target)
                    members.append(member)
            require_free_space(target, sum(each.file_size for each in members), self.source)
            try:
                archive.extractall(target, members)
            except NotImplementedError as error:
                raise InputError(f"{file}: {str(error).lower()}; unpack it yourself") from None

    def _untar(self, file: Path, target: Path) -> None:
        with opened_tar(file) as archive:
            for member in tar_members(archive):
                self._count(member.size, target)
                if not member.isdir() and _is_wanted(file, member.name, member.isreg()):
                    archive.extract(member, target, set_attrs=False, filter="data")
            # The checksum of a compressed stream comes after the padding, and is verified there.
            archive.fileobj.read(1 << 24)

    def _count(self, size: int, target: Path) -> None:
        self.files += 1
        self.bytes += max(size, _DISK_BLOCK)
        excess = None
        if self.files > MAX_FILES:
            excess = f"{MAX_FILES:,} files"
        elif self.bytes > MAX_BYTES:
            excess = f"{MAX_BYTES / 1e9:,.0f} GB"
        elif self.bytes > max(_HARMLESS_BYTES, MAX_RATIO * self.packed_bytes):
            excess = f"{MAX_RATIO} times its size"
        if excess:
            raise InputError(
                f"{self.source} unpacks to more than {excess}, which is the limit; if you trust "
                f"it, unpack it yourself"
            )
        if self.bytes > self.bytes_with_room:
            require_free_space(target, size + _BYTES_BETWEEN_DISK_CHECKS, self.source)
            self.bytes_with_room = self.bytes + _BYTES_BETWEEN_DISK_CHECKS


class _StrictTarInfo(tarfile.TarInfo):
    """`tarfile` takes a damaged or missing header for the end, and so loses files silently."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise
        except tarfile.HeaderError as error:
            raise tarfile.ReadError(error) from None


def _opened_zip(file: Path) -> zipfile.ZipFile:
    """macOS and Linux write names in UTF-8 without saying so, where the format means CP437."""
    try:
        return zipfile.ZipFile(file, metadata_encoding="utf-8")
    except UnicodeDecodeError:
        return zipfile.ZipFile(file)


def _is_wanted(file: Path, name: str, is_regular: bool) -> bool:
    """Passes over hidden files, and refuses a member that is unsafe to unpack."""
    parts = PurePosixPath(name).parts
    if ".." in parts:
        problem = "lies outside the archive"
    elif len(parts) > MAX_DEPTH:
        problem = f"lies more than {MAX_DEPTH} folders deep"
    elif not parts or any(part.startswith((".", "__MACOSX")) for part in parts):
        return False
    elif not is_regular:
        problem = "is a link or a device"
    else:
        return True
    raise InputError(f"{file}: '{one_line(name[:200])}' {problem}, so it is not unpacked")


@contextmanager
def _explained(file: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise damaged(file, kind, error) from None
    except OSError as error:
        # gzip and bz2 report damage as an OSError without a number.
        if error.errno in (None, errno.EINVAL, *_BAD_NAMES):
            raise damaged(file, kind, error.strerror or error) from None
        if error.filename == str(file):
            raise InputError(f"cannot read {file}: {error.strerror}") from None
        raise
