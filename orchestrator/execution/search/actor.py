"""A Ray Tune actor that trains one trial after another, an epoch a step."""

import time
import traceback
from typing import TYPE_CHECKING, Any

from ray import tune

from orchestrator.execution.search.crew import Crew
from orchestrator.execution.search.messages import Order, Report
from orchestrator.execution.session import restore_user_home
from orchestrator.locations import locate
from orchestrator.runs.folder import RunFolder

if TYPE_CHECKING:
    from orchestrator.execution.search.runner import TrialRunner

_IDLE_SECONDS = 0.02


class TrialActor(tune.Trainable):
    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        return tune.PlacementGroupFactory([config["resources"]])

    def setup(self, config: dict[str, Any]) -> None:
        restore_user_home()
        folder = RunFolder(locate(config["run"]))
        is_team = folder.manifest().attempts[-1].placement.trial_workers > 1
        self.worker = Crew(folder) if is_team else _lone_runner(folder)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True

    def step(self) -> dict[str, Any]:
        if self.config["order"] is None:
            time.sleep(_IDLE_SECONDS)
            return {"report": None}
        try:
            report = self.worker.step(Order.model_validate_json(self.config["order"]))
        except Exception as error:
            # Reported and not raised: Tune would discard this warm actor.
            traceback.print_exc()
            report = Report.of_failure(error)
        return {"report": report.model_dump_json()}

    def cleanup(self) -> None:
        if isinstance(self.worker, Crew):
            self.worker.dismiss()


def _lone_runner(folder: RunFolder) -> "TrialRunner":
    # Imported here, so that Ray's driver never loads PyTorch.
    import torch

    from orchestrator.execution.search.runner import TrialRunner
    from orchestrator.training.team import Team

    device = folder.manifest().attempts[-1].placement.device
    return TrialRunner(folder, Team(torch.device("cuda:0" if device == "cuda" else "cpu")))
