"""Records which model files this user allows to be executed.

A run folder may come from anyone, and its model file is Python code. The user trusts a file by
submitting it, or with `--trust-code`. Each decision is an empty file in the user's state folder,
named after a digest of the code. So it follows a run that is moved, and ends when the code changes.
"""

import hashlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import platformdirs

from orchestrator.errors import InputError
from orchestrator.runs.folder import CODE_FOLDER, RunFolder
from orchestrator.runs.records.run import ModelCard
from orchestrator.runs.sweep import RunOrSweepFolder, SweepFolder
from orchestrator.spec.loading import SpecOrigin
from orchestrator.spec.model import ModelSpec
from orchestrator.storage.files import read_record
from orchestrator.storage.locations import Location, locate

# Decisions that could not be written, as in a read-only home folder, last until the process ends.
_unsaved: set[Path] = set()


class UntrustedCodeError(InputError):
    """A run's model file would have to be executed, and the user has not allowed that."""


def trust(models: Iterable[ModelSpec]) -> None:
    """Remembers that the files of these models may run, with the content that they have now."""
    for _, digest in _digests(models):
        marker = _trust_folder() / digest
        try:
            marker.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            marker.touch()
        except OSError:
            _unsaved.add(marker)


def trusted_digests() -> frozenset[str]:
    """Returns a digest for each model that this user has submitted or allowed."""
    folder = _trust_folder()
    markers = [each for each in _unsaved if each.parent == folder]
    with suppress(OSError):
        markers += folder.iterdir()
    return frozenset(each.name for each in markers)


def require_trusted(models: Iterable[ModelSpec], trusted: Collection[str] | None = None) -> None:
    """Refuses a model whose file is not trusted. A cluster's job passes its user's digests."""
    for file, digest in _digests(models):
        if digest not in (trusted_digests() if trusted is None else trusted):
            raise UntrustedCodeError(
                f"the model needs the Python code in {file}, which you have not submitted or "
                f"allowed in its present form. Read it, and if you trust it, add --trust-code "
                f"(in Python, trust_code=True)"
            )


def models_of(folder: RunOrSweepFolder) -> list[ModelSpec]:
    """Lists every model that training or using a run, or any run of a sweep, can build.

    Training builds the model in spec.yaml. The stored model always names the copy in `code/`,
    which is another file if spec.yaml was edited to point elsewhere.
    """
    if isinstance(folder, SweepFolder):
        planned = [folder.spec_of(member).model for member in folder.manifest().members]
        return planned + [model for run in folder.begun() for model in models_of(run)]
    card, trained = read_record(folder.card_file, ModelCard), folder.spec.model
    stored = [folder.relative(trained), *(each.model for each in (card.members if card else ()))]
    return [trained, *map(folder.absolute, stored)]


def comes_from_a_run(model: ModelSpec, origin: SpecOrigin) -> bool:
    """Tells whether a spec's model file is in a run, or was named by a spec that is in a run.

    Submitting such a spec is a way to use that run, and says nothing of who wrote the code.
    """
    if not model.module:
        return False
    if is_stored(model):
        return True
    is_from_file = bool(origin.lines) and origin.file_and_line("model.module") != "--set"
    return is_from_file and _is_run(locate(origin.source).parent)


def is_stored(model: ModelSpec) -> bool:
    """Tells whether the module's file is the copy that a run keeps in its `code` folder."""
    folder = locate(model.module_file).parent
    return folder.name == CODE_FOLDER and _is_run(folder.parent)


def _is_run(path: Location) -> bool:
    return RunFolder(path).manifest_file.exists()


def _trust_folder() -> Path:
    return platformdirs.user_state_path("orchestrator") / "trusted-code"


def _digests(models: Iterable[ModelSpec]) -> Iterator[tuple[Location, str]]:
    """Yields the file and the digest of each model that has code.

    The digest also covers the name that is called. Otherwise a run could call any function that a
    trusted file imports, with arguments of its own choice.
    """
    for module in dict.fromkeys(model.module for model in models if model.module):
        path, _, name = module.rpartition(":")
        file = locate(path)
        try:
            if not file.exists():
                continue  # It cannot run, and building the model says that it is missing.
            if isinstance(file, Path) and not file.is_file():
                raise InputError(f"the model's code {file} is not a regular file")
            code = file.read_bytes()
        except OSError as error:
            raise InputError(f"cannot read {file}: {error.strerror or error}") from None
        yield file, hashlib.sha256(f"{name}:".encode() + code).hexdigest()
