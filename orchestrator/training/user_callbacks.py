"""The callbacks that users pass to `submit` and `resume`, and how they reach other processes.

The API imports this, so it must not import PyTorch.
"""

import os
import pickle
import sys
import traceback
from collections.abc import Iterable
from contextlib import chdir, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

from orchestrator.errors import CallbackError, InputError, explain
from orchestrator.runs.records.training import Epoch
from orchestrator.storage.locations import Location

if TYPE_CHECKING:
    from torch import nn

Hook = Literal["on_epoch_start", "on_epoch_end"]


@dataclass
class TrainingState:
    """What a `Callback` is given: the model in training, its epochs so far, and a way to stop."""

    model: "nn.Module"
    """The network itself, on its device and in eval mode. It takes images that are scaled."""
    epoch: int
    """The number of the epoch that starts or has ended, counted from 1."""
    history: list[Epoch]
    """The epochs that have ended, with those from before a resume."""
    trial: int | None
    """The number of the trial, in a search or an ensemble."""
    run_path: Location
    should_stop: bool = False

    @property
    def metrics(self) -> Epoch | None:
        """The metrics of the last epoch that has ended, or None before the first has."""
        return self.history[-1] if self.history else None

    def stop(self) -> None:
        """Ends the run or the trial after this epoch. Its best model is kept and scored."""
        self.should_stop = True


class Callback:
    """The base class for your own code in training. Override either hook, or both.

    A plain run on one device calls your object itself. With several workers, the first one calls
    a copy of it, and every trial gets a fresh copy. An exception fails the run.

    Example:
        >>> class StopWhenGood(orchestrator.Callback):
        ...     def on_epoch_end(self, state):
        ...         if state.metrics.val_accuracy > 0.98:
        ...             state.stop()
        >>> run = orchestrator.submit("cnn.yaml", callbacks=[StopWhenGood()])
    """

    def on_epoch_start(self, state: TrainingState) -> None:
        """Runs before an epoch's first step, and again if a run is resumed inside that epoch."""

    def on_epoch_end(self, state: TrainingState) -> None:
        """Runs once the epoch has been validated, and before its checkpoint is saved."""


@dataclass(frozen=True)
class CallbackList:
    """The callbacks of one `submit` or `resume`. They are never stored in the run folder."""

    callbacks: list[Callback] = field(default_factory=list)
    working_folder: Path | None = None
    """On a worker, that of the user's program, so that a relative path means what it does there."""

    def __bool__(self) -> bool:
        return bool(self.callbacks)

    @classmethod
    def checked(cls, callbacks: Iterable[Callback], address: str | None = None) -> "CallbackList":
        """Raises an `InputError` unless these are callbacks that can be called."""
        if not isinstance(callbacks, Iterable):
            raise InputError("callbacks takes a list, as in callbacks=[MyCallback()]")
        for each in (given := list(callbacks)):
            if not isinstance(each, Callback):
                found = f"the class {each.__name__}" if isinstance(each, type) else _name(each)
                raise InputError(f"callbacks takes instances of orchestrator.Callback, not {found}")
            # Other libraries have more hooks, and one that is never called would go unnoticed.
            for name in dir(each):
                is_hook = name.startswith("on_") and callable(getattr(type(each), name, None))
                if is_hook and name not in get_args(Hook):
                    hooks = " and ".join(get_args(Hook))
                    raise InputError(f"{_name(each)}.{name} is no hook; the hooks are {hooks}")
        if given and address:
            raise InputError(
                "callbacks cannot go with address, as a cluster's job does not run your program. "
                "Leave out one of the two; train.early_stopping and loggers work on a cluster"
            )
        return cls(given)

    def copy(self) -> "CallbackList":
        """Returns copies that share no state with these, or raises an `InputError`."""
        return replace(self, callbacks=pickle.loads(self._pickled())) if self else self

    def save(self, file: Path) -> None:
        """Writes the callbacks to a private file, with what another process needs to load them."""
        import_paths = [os.path.abspath(each) for each in sys.path]  # noqa: PTH100
        file.write_bytes(pickle.dumps((import_paths, Path.cwd(), self._pickled())))

    @classmethod
    def load(cls, file: Path) -> "CallbackList":
        """Reads what `save` wrote."""
        import_paths, working_folder, pickled = pickle.loads(file.read_bytes())
        sys.path += [each for each in import_paths if each not in sys.path]
        try:
            with chdir(working_folder):
                return cls(pickle.loads(pickled), working_folder)
        except Exception as error:
            raise CallbackError(f"a worker cannot load your callbacks: {explain(error)}") from error

    def call(self, hook: Hook, state: TrainingState) -> str | None:
        """Calls a hook of each callback, and returns the name of the first that asked to stop."""
        stopped_by = None
        for callback in self.callbacks:
            try:
                with chdir(self.working_folder) if self.working_folder else nullcontext():
                    getattr(callback, hook)(state)
            except Exception as error:
                raise CallbackError(_blame(callback, hook, error)) from error
            stopped_by = stopped_by or (_name(callback) if state.should_stop else None)
        return stopped_by

    def _pickled(self) -> bytes:
        import cloudpickle  # Unlike pickle, it takes the classes of a script or a notebook.

        try:
            return bytes(cloudpickle.dumps(self.callbacks))
        except Exception as error:
            raise InputError(
                f"trials and workers get copies of your callbacks, which cannot be pickled "
                f"({explain(error)}). Open files and connections inside a hook"
            ) from None


NO_CALLBACKS = CallbackList()


def _name(callback: object) -> str:
    return type(callback).__name__


def _blame(callback: Callback, hook: Hook, error: Exception) -> str:
    """The traceback's first frame is our call, and the next is the user's hook."""
    frame = traceback.extract_tb(error.__traceback__)[:2][-1]
    place = f"{Path(frame.filename).name}, line {frame.lineno}"
    return f"your callback {_name(callback)}.{hook} ({place}) raised {explain(error)}"
