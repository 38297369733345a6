"""What each worker of a run does, in the calling process or under Ray Train."""

from collections.abc import Callable
from contextlib import ExitStack, closing

from orchestrator.data.run_images import dataset_of
from orchestrator.devices.malloc import keep_freed_memory
from orchestrator.errors import CannotLearnError
from orchestrator.loggers import Loggers
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.records.training import Epoch
from orchestrator.search.auto import AutoController
from orchestrator.search.executor import SlotPool, TrialResult
from orchestrator.search.runner import TrialRunner
from orchestrator.training.callbacks import Callback, Checkpointer, ProgressWriter
from orchestrator.training.checkpoints import Checkpoint
from orchestrator.training.distributed import DistributedContext
from orchestrator.training.factory import TrainerFactory
from orchestrator.training.user_callbacks import NO_CALLBACKS, CallbackList
from orchestrator.training.user_hooks import UserHooks

OnEpoch = Callable[[Epoch], None]


@keep_freed_memory()
def fit(
    folder: RunFolder,
    context: DistributedContext,
    on_epoch: OnEpoch = lambda epoch: None,
    user_callbacks: CallbackList = NO_CALLBACKS,
) -> None:
    """Train a run to its end, from its checkpoint if any. Every worker calls `on_epoch`."""
    manifest, file = folder.manifest(), folder.checkpoint_file
    data, placement, span = manifest.outline.data, manifest.placement, manifest.schedules[-1]
    deadline = manifest.attempts[-1].deadline
    factory = TrainerFactory(
        folder.spec, dataset_of(folder), data, context, placement.precision, span, deadline
    )
    trainer = factory.build(Checkpoint.load(file) if file.exists() else None)
    callbacks: list[Callback] = [UserHooks(user_callbacks, folder)]
    try:
        with ExitStack() as stack:
            if context.is_main_process:
                loggers = Loggers(folder)
                # A kill may have come between the checkpoint and the logs that follow it.
                loggers.log(trainer.history)
                checkpointer = Checkpointer(lambda epochs: file, on_saved=loggers.log)
                stack.callback(checkpointer.wait)
                progress = stack.enter_context(closing(ProgressWriter(folder.progress_file)))
                user_hooks = UserHooks(user_callbacks, folder, save=checkpointer.save)
                callbacks = [user_hooks, checkpointer, progress]
            while not trainer.is_done:
                trainer = factory.for_next_epoch(trainer)
                trainer.run_epoch(*callbacks)
                on_epoch(trainer.history.epochs[-1])
    except CannotLearnError:
        # Every worker reaches the same verdict. The main one records it, and then reports it.
        if context.is_main_process:
            loggers.log(trainer.history)
            raise


def fit_auto(
    folder: RunFolder, context: DistributedContext, user_callbacks: CallbackList = NO_CALLBACKS
) -> None:
    """Train the trials of `model: auto` in turn on one device, where Ray would only cost time."""
    controller = AutoController(folder, SlotPool(1, 1, folder.manifest().placement.memory))
    with closing(TrialRunner(folder, context, user_callbacks)) as runner:
        while request := controller.next_request():
            goes_on = True
            while goes_on:
                try:
                    result = runner.step(request)
                except Exception as error:
                    folder.log_unexpected(error)
                    result = TrialResult.of_failure(error)
                goes_on = controller.receive(request.trial, result)
