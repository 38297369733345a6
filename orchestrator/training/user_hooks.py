"""Connects a user's callbacks to a `Trainer`."""

from collections.abc import Callable
from typing import cast

import torch.distributed as dist

from orchestrator.errors import CallbackError
from orchestrator.runs.folder import RunFolder
from orchestrator.training.callbacks import Callback
from orchestrator.training.diagnosis.monitor import Monitor
from orchestrator.training.trainer import Trainer
from orchestrator.training.user_callbacks import CallbackList, Hook, TrainingState


class UserHooks(Callback):
    """Calls the user's callbacks on the main worker, and passes their effects on to the others.

    It must come before the `Checkpointer`, so that a checkpoint holds a request to stop. If a
    callback raises at an epoch's end, `save` is called first, so that the epoch is not lost.
    """

    def __init__(
        self,
        callbacks: CallbackList,
        folder: RunFolder,
        trial: int | None = None,
        save: Callable[[Trainer], None] = lambda trainer: None,
    ) -> None:
        self.callbacks, self.folder, self.trial, self.save = callbacks, folder, trial, save
        self.stopped_by: str | None = None

    def on_epoch_start(self, trainer: Trainer) -> None:
        if self.callbacks:
            self._call("on_epoch_start", trainer, trainer.epoch)

    def on_epoch_end(self, trainer: Trainer) -> None:
        if not self.callbacks:
            return
        try:
            self._call("on_epoch_end", trainer, trainer.epoch - 1)
        except CallbackError:
            self.save(trainer)
            raise
        if trainer.context.broadcast(self.stopped_by is not None):
            # Only the main worker knows the name, and only its history is stored.
            stop = {"stopped_by": self.stopped_by or "a callback"}
            trainer.history = trainer.history.model_copy(update=stop)
            for each in trainer.callbacks:
                if isinstance(each, Monitor):  # It did not know that this epoch is the last.
                    each.on_epoch_end(trainer)

    def _call(self, hook: Hook, trainer: Trainer, epoch: int) -> None:
        model, context = trainer.model, trainer.context
        if context.is_main_process:
            state = TrainingState(
                model, epoch, list(trainer.history.epochs), self.trial, self.folder.path
            )
            # In training mode, a callback's forward pass would change the batch norms.
            modes = {module: module.training for module in model.modules()}
            model.eval()
            try:
                stopped_by = self.callbacks.call(hook, state)
            except CallbackError as error:
                self.folder.log_unexpected(cast("Exception", error.__cause__))
                raise
            self.stopped_by = self.stopped_by or stopped_by
            for module, mode in modes.items():
                module.training = mode
        context.barrier()  # A callback may take longer than a collective may wait.
        # A callback may have changed the weights, and the workers' models must stay equal.
        for tensor in model.state_dict().values() if context.size > 1 else ():
            dist.broadcast(tensor, src=0)
