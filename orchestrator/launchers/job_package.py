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
from orchestrator.launchers.jobs import DATA_ARCHIVE, REQUEST_FILE, JobRequest, Submission
from orchestrator.spec.loading import SpecOrigin
from orchestrator.spec.root import Spec
from orchestrator.storage.locations import Location, locate, read_chunks
from orchestrator.training.plan import decode_data, plan_run

_MOST_CARRIED_BYTES = 95 * 10**6  # Ray's dashboard takes 100 MiB.
_MOST_DECODED_HERE_BYTES = 4 * 10**9


def pack_submission(
    job: str,
    spec: Spec,
    origin: SpecOrigin,
    out: str | None,
    storage: str | None,
    on_progress: OnProgress,
) -> bytes:
    """Return the package of a job that starts a new run."""
    files, document, key, why_not = {}, spec.to_document(), None, None
    if spec.model.module:
        from orchestrator.models.custom import read_code  # It loads PyTorch.

        files[f"code/{PurePath(spec.model.module_file).name}"] = read_code(spec.model)
        document["model"]["module"] = f"code/{PurePath(spec.model.module).name}"
    if spec.data.leave_out:
        document["data"]["leave_out"] = name = f"lists/{PurePath(spec.data.leave_out).name}"
        files[name] = read_list(spec.data)
    if spec.data.path and isinstance(path := locate(spec.data.path), Path) and path.exists():
        why_not = (
            f"it is too big to send with the job, which takes {_MOST_CARRIED_BYTES // 10**6} MB"
        )
        if _source_bytes(spec) <= _MOST_DECODED_HERE_BYTES:
            decoded = decode_data(spec, on_progress)
            # A mistake is better found before anything is sent.
            plan_run(spec, split_up(decoded, spec.data))
            if archive := _compressed(decoded):
                files[DATA_ARCHIVE], key, why_not = archive, decoded.folder.name, None
    fields = {"out": out, "storage": storage, "carried_data": key, "why_not_carried": why_not}
    task = Submission.model_validate({"spec": document, "origin": asdict(origin), **fields})
    return pack(JobRequest(job=job, task=task), files)


def pack(request: JobRequest, files: dict[str, bytes]) -> bytes:
    """Return a zip archive of the request and the files."""
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, each in {REQUEST_FILE: request.model_dump_json().encode(), **files}.items():
            archive.writestr(name, each)
    return content.getvalue()


def can_carry(files: dict[str, bytes]) -> bool:
    """Tell whether these files are small enough to go with a job."""
    return sum(map(len, files.values())) <= _MOST_CARRIED_BYTES


def _source_bytes(spec: Spec) -> int:
    files = map(Path, source_files(spec.data, spec.task))
    return sum(file.stat().st_size for file in files if file.exists())


def _compressed(decoded: DecodedData) -> bytes | None:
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
                    if content.tell() > _MOST_CARRIED_BYTES:
                        return None
    return content.getvalue()
