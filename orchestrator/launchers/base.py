"""Defines the interface through which a workflow trains a run, whatever the hardware is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from orchestrator.data.decoding import OnProgress
from orchestrator.data.images import DecodedData
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.run import Placement, Result, RunPlan
from orchestrator.spec.model import ModelSpec
from orchestrator.spec.root import Spec
from orchestrator.storage.locations import Location
from orchestrator.training.plan import decode_data

if TYPE_CHECKING:
    from orchestrator.training.speed import Speed

Finalize = Callable[[RunFolder], Result]
"""Stores and scores the model of a trained run. It can be pickled, to be called on a worker."""
Task = Callable[[], None]
"""Work for one worker. It can be pickled, and it can be called again if that worker dies."""


class Launcher(ABC):
    """Provides the data and the workers for a run. A workflow calls these methods in order.

    A cluster's launcher works inside a job, which a `jobs.JobClient` starts from elsewhere.
    """

    def preloading_ray(self, spec: Spec) -> AbstractContextManager[None]:
        """Load Ray in the background during the block, if this launcher will have to start it."""
        return nullcontext()

    def load_data(
        self, spec: Spec, on_progress: OnProgress, parent: Location | None
    ) -> DecodedData:
        """Return the spec's decoded data, from the cache if it is there.

        `parent` is where the run will be stored, if there is to be one.
        """
        return decode_data(spec, on_progress)

    def preload_backbone(self, spec: Spec, classes: int) -> object:
        """Return the spec's backbone if this process will need its weights, or else None."""
        return None

    @abstractmethod
    def prepare(self, spec: Spec, plan: RunPlan, parent: Location) -> tuple[Placement, str | None]:
        """Choose the workers for a run that will be stored under `parent`, or refuse the spec.

        It also returns where other nodes can fetch the decoded data, if any have to.
        """

    @abstractmethod
    def measure_speed(self, placement: Placement) -> "Speed":
        """Time one of the workers' devices, for `model: auto`."""

    def fetch_weights(self, model: ModelSpec, on_progress: OnProgress, *, offline: bool) -> None:  # noqa: B027
        """Download a backbone's weights for the workers, unless they do that for themselves."""

    @abstractmethod
    def run(self, folder: RunFolder, finalize: Finalize) -> Result:
        """Train the run on the workers that its manifest names, and then call `finalize`."""

    def sharing_ray(
        self, placements: Sequence[Placement], logs: Location
    ) -> AbstractContextManager["Launcher"]:
        """Return a launcher that starts Ray at most once, for runs with any of these placements."""
        return nullcontext(self)

    @abstractmethod
    def run_tasks(self, tasks: Sequence[Task], placement: Placement) -> list[str | None]:
        """Run the tasks in order, on the placement's workers. Return each one's error, or None."""
