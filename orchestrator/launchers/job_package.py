"""Packs what a job needs: its request, the user's model file and, if it is small, their data."""

import io
import zipfile
from dataclasses import asdict
from pathlib import Path, PurePath

from orchestrator.data.dataset import split_up
from orchestrator.data.decoding import OnProgress
from orchestrator.data.entry import entry_files
from orchestrator.data.images import DecodedData
from orchestrator.data.leave_out import read_list
from orchestrator.data.shards import ShardedImages
from orchestrator.data.sources.reading import source_files
from orchestrator.launchers.jobs import REQUEST_FILE, JobRequest, SubmittedSpec, data_archive
from orchestrator.spec.loading import SpecOrigin
from orchestrator.spec.root import Spec
from orchestrator.storage.locations import Location, locate, read_chunks
from orchestrator.training.plan import decode_data, plan_run

_MOST_CARRIED_BYTES = 95 * 10**6  # Ray's dashboard takes 100 MiB.
_MOST_DECODED_HERE_BYTES = 4 * 10**9


def pack_spec(
    spec: Spec,
    origin: SpecOrigin,
    files: dict[str, bytes],
    on_progress: OnProgress,
    *,
    with_data: bool,
) -> SubmittedSpec:
    """Add a spec's code and data to a package's `files`, and return its part of the request."""
    document, key, why_not = spec.to_document(), None, None
    if spec.model.module:
        from orchestrator.models.custom import read_code  # It loads PyTorch.

        folder = f"code/{len(files)}"  # The files of two specs may have the same name.
        files[f"{folder}/{PurePath(spec.model.module_file).name}"] = read_code(spec.model)
        document["model"]["module"] = f"{folder}/{PurePath(spec.model.module).name}"
    if spec.data.leave_out:
        name = f"lists/{len(files)}/{PurePath(spec.data.leave_out).name}"
        files[name], document["data"]["leave_out"] = read_list(spec.data), name
    path = spec.data.path and locate(spec.data.path)
    if with_data and isinstance(path, Path) and path.exists():
        why_not = (
            f"it is too big to send with the job, which takes {_MOST_CARRIED_BYTES // 10**6} MB"
        )
        if _source_bytes(spec) <= _MOST_DECODED_HERE_BYTES:
            decoded = decode_data(spec, on_progress)
            # A mistake is better found before anything is sent.
            plan_run(spec, split_up(decoded, spec.data))
            name, room = data_archive(decoded.folder.name), _MOST_CARRIED_BYTES - _size(files)
            if archive := files.get(name) or _compressed(decoded, room):
                files[name], key, why_not = archive, decoded.folder.name, None
    return SubmittedSpec(
        spec=document, origin=asdict(origin), carried_data=key, why_not_carried=why_not
    )


def pack(request: JobRequest, files: dict[str, bytes]) -> bytes:
    """Return a zip archive of the request and the files."""
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, each in {REQUEST_FILE: request.model_dump_json().encode(), **files}.items():
            archive.writestr(name, each)
    return content.getvalue()


def can_carry(files: dict[str, bytes]) -> bool:
    """Tell whether these files are small enough to go with a job."""
    return _size(files) <= _MOST_CARRIED_BYTES


def _size(files: dict[str, bytes]) -> int:
    return sum(map(len, files.values()))


def _source_bytes(spec: Spec) -> int:
    files = map(Path, source_files(spec.data, spec.task))
    return sum(file.stat().st_size for file in files if file.exists())


def _compressed(decoded: DecodedData, room: int) -> bytes | None:
    """Zip a cache entry, and return None as soon as it is too big to send."""
    entry = decoded.folder
    files: list[Location] = [entry / name for name in entry_files(entry)]
    if isinstance(images := decoded.pool.images, ShardedImages):
        files += [images.home / name for name in images.shard_names()]
    with zipfile.ZipFile(
        content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1
    ) as archive:
        for file in files:
            with archive.open(f"{entry.name}/{file.name}", "w", force_zip64=True) as member:
                for block in read_chunks(file):
                    member.write(block)
                    if content.tell() > room:
                        return None
    return content.getvalue()
