"""Opens the run that `model.from_run` names."""

from orchestrator.errors import InputError, SpecError
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.run import ModelCard
from orchestrator.spec.model import ModelSpec
from orchestrator.storage.files import read_record
from orchestrator.storage.locations import locate


def earlier_run(model: ModelSpec) -> RunFolder:
    """Returns the run's folder, or raises `SpecError` if there is no such run."""
    try:
        return RunFolder.open(locate(str(model.from_run)))
    except InputError as error:
        raise SpecError("model.from_run", str(error)) from None


def earlier_card(model: ModelSpec) -> ModelCard:
    """Returns the card of the run's model. Of an ensemble, only the first member is used."""
    folder = earlier_run(model)
    if (card := read_record(folder.card_file, ModelCard)) is None:
        raise SpecError("model.from_run", f"{folder.path} has no model yet; resume it to its end")
    return card
