"""Trains on the Ray that a job has started for itself, on nodes that a scheduler has lent it."""

from contextlib import AbstractContextManager, nullcontext

from orchestrator.data.decoding import OnProgress
from orchestrator.launchers.local import LocalLauncher
from orchestrator.launchers.ray.allocation_node import live_nodes
from orchestrator.launchers.ray.cluster import RayClusterLauncher
from orchestrator.runs.records.run import Placement, RunPlan
from orchestrator.spec.model import ModelSpec
from orchestrator.spec.root import Spec
from orchestrator.storage.locations import Location


class AllocationLauncher(RayClusterLauncher):
    """Uses a cluster whose nodes neither come nor go, and which share the user's caches."""

    has_users_environment = True

    def prepare(self, spec: Spec, plan: RunPlan, parent: Location) -> tuple[Placement, str | None]:
        placement, published = super().prepare(spec, plan, parent)
        advice = placement.advice
        if placement.nodes < (nodes := live_nodes()):
            advice = (
                f"This uses only {placement.nodes} of the job's {nodes} nodes. "
                f"Ask for fewer, or raise resources.workers."
            )
        return placement.model_copy(update={"least_workers": None, "advice": advice}), published

    def fetch_weights(self, model: ModelSpec, on_progress: OnProgress, *, offline: bool) -> None:
        LocalLauncher().fetch_weights(model, on_progress, offline=offline)

    def _must_be_shared(self, storage: Location) -> bool:
        return True

    def _serving_storage(self) -> AbstractContextManager[None]:
        return nullcontext()
