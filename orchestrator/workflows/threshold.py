"""Gives a finished run another operating point, or none, without training it again."""

from orchestrator.data.run_images import dataset_of
from orchestrator.devices.hardware import best_device
from orchestrator.devices.threads import limited_threads
from orchestrator.errors import InputError, SpecError
from orchestrator.inference.calibration import choose_thresholds
from orchestrator.inference.predictor import Predictor, read_final_model
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.operating_point import NOTE_START, require_possible
from orchestrator.runs.records.run import Result
from orchestrator.runs.results import DERIVED_FILES
from orchestrator.spec.loading import load_spec
from orchestrator.spec.root import Spec
from orchestrator.spec.train import OperatingPoint
from orchestrator.storage.files import write_record
from orchestrator.storage.locks import writer_lock
from orchestrator.workflows.finalize import cached_layers, validation_outputs, with_scores


@limited_threads()
def set_operating_point(folder: RunFolder, wanted: OperatingPoint | None) -> Result:
    """Choose the threshold on validation data, score the model with it, and store both."""
    try:
        require_possible(wanted, folder.manifest().outline.data)
    except SpecError as error:
        raise InputError(error.problem) from None
    with writer_lock(folder.path):
        result = folder.stored_result()
        if result is None or result.status != "finished":
            raise InputError(f"{folder.path} has not finished; resume it first")
        if wanted is None and read_final_model(folder).card.operating_point is None:
            return result
        spec, dataset = _with_point(folder.spec, wanted), dataset_of(folder)
        model = Predictor(folder, best_device(spec.resources.device))
        frozen = cached_layers(model, result.best_epoch, dataset)
        found = validation_outputs(model, spec, dataset, frozen)
        card = choose_thresholds(model.card, found.outputs, found.labels, wanted)
        model.load(read_final_model(folder)._replace(card=card))
        result = result.model_copy(update={"notes": _notes(folder, result)})
        result = with_scores(result, model, spec, dataset, found)

        # The specs get it too, so that it holds when the run is extended or repeated.
        if spec.has_trials and folder.best_spec_file.exists():
            best = _with_point(load_spec(folder.best_spec_file)[0], wanted)
            folder.write_spec(best, folder.best_spec_file)
        folder.write_spec(spec)
        write_record(folder.card_file, card)
        write_record(folder.result_file, result)
    return result


def _with_point(spec: Spec, wanted: OperatingPoint | None) -> Spec:
    return spec.model_copy(
        update={"train": spec.train.model_copy(update={"operating_point": wanted})}
    )


def _notes(folder: RunFolder, earlier: Result) -> list[str]:
    notes = [note for note in earlier.notes if not note.startswith(NOTE_START)]
    if earlier.test:
        notes.append(
            f"{NOTE_START} was changed after the test set had been scored. If a test score led "
            f"you to it, this one may be too optimistic."
        )
    stale = (name for name in DERIVED_FILES if (folder.path / name).exists())
    return notes + [f"{NOTE_START} has changed since {name}; write it again." for name in stale]
