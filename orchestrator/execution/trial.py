"""A Ray Tune actor that trains one trial after another, an epoch a step."""

import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ray import tune

from orchestrator.data.dataset import load_dataset
from orchestrator.errors import WriteError, explain
from orchestrator.execution.session import restore_user_home
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records import History
from orchestrator.runs.tensors import write_tensors
from orchestrator.spec.space import trial_spec
from orchestrator.training.progress import ProgressWriter

if TYPE_CHECKING:
    from orchestrator.training.engine import Engine


class TrialActor(tune.Trainable):
    def setup(self, config: dict[str, Any]) -> None:
        restore_user_home()
        self.folder = RunFolder.open(Path(config["run"]))
        self.manifest = self.folder.manifest()
        self.dataset = load_dataset(self.folder.spec.data)
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.trial_folder = self.folder.trial(new_config["trial"])
        self.progress = ProgressWriter(self.trial_folder.progress_file)
        self.engine: Engine | None = None
        return True

    def step(self) -> dict[str, Any]:
        try:
            engine = self.engine = self.engine or self._new_engine()
            engine.run_epoch(self.progress)
            if engine.improved:
                write_tensors(self.trial_folder.weights_file, engine.best_weights, {})
        except WriteError as error:
            return {"done": True, "write_error": str(error)}
        except Exception as error:
            # Reported and not raised: Tune would discard this warm actor.
            traceback.print_exc()
            history = (self.engine.history if self.engine else History()).model_dump_json()
            return {"done": True, "status": "failed", "history": history, "error": explain(error)}
        return {
            "done": engine.is_done,
            "status": "finished" if engine.is_done else "running",
            "merit": engine.history.epochs[-1].merit(engine.spec.train.metric),
            "history": engine.history.model_dump_json(),
        }

    def _new_engine(self) -> "Engine":
        # Imported here, so that Ray's driver never loads PyTorch.
        import torch

        from orchestrator.training.engine import Engine
        from orchestrator.training.team import Team

        placement = self.manifest.attempts[-1].placement
        torch.set_num_threads(placement.threads)
        (trial,) = self.folder.trials([self.config["trial"]])
        spec, team = (
            trial_spec(self.folder.spec, trial.params),
            Team(torch.device(placement.device)),
        )
        return Engine(spec, self.dataset, self.manifest.outline.data, team, placement.precision)
