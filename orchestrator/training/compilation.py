"""Switches a backbone to `torch.compile` once its run proves long enough to repay that."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.devices.base import Device
from orchestrator.tasks.base import RunningMetrics
from orchestrator.training.callbacks import Callback
from orchestrator.training.time_limit import TimeLimit
from orchestrator.training.trainer import Trainer

# Compiling takes a minute or two, and is expected to save a fifth of each step.
_SECONDS_THAT_REPAY = 600
_LEAST_TIMED_STEPS = 10
# Fused kernels round otherwise, and in 16 bits a deep network's gradient shows that.
_MOST_RELATIVE_ERROR = 0.4


class CompilableNetwork(nn.Module):
    """Calls a network, or its compiled form for the one batch shape that was compiled."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.compiled: dict[torch.Size, Callable[[Tensor], Tensor]] = {}

    def forward(self, images: Tensor) -> Tensor:
        return self.compiled.get(images.shape, self.network)(images)

    def try_compiling(self, images: Tensor, device: Device) -> None:
        """Compile for these images, and keep that only if it works and has the eager gradient."""
        # Dropout then draws the same masks as it does eagerly, so the two can be compared.
        options: dict[str, Any] = {"fallback_random": True}
        buffers = [(each, each.clone()) for each in self.network.buffers()]
        try:
            compiled = torch.compile(self.network, dynamic=False, options=options)
            eager, found = (
                self._gradient(each, images, device) for each in (self.network, compiled)
            )
            if eager.dist(found) < _MOST_RELATIVE_ERROR * eager.norm():
                self.compiled[images.shape] = compiled
        except Exception:  # It needs Triton, a C compiler and more memory, and may fail in any way.
            pass
        finally:
            for buffer, value in buffers:
                buffer.copy_(value)

    def _gradient(self, call: Callable[[Tensor], Tensor], images: Tensor, device: Device) -> Tensor:
        """It bypasses `backward`, so neither the weights nor the other workers notice."""
        with device.seeded(0):
            with device.autocast():
                outputs = call(images)
            trainable = [each for each in self.network.parameters() if each.requires_grad]
            loss = outputs.float().norm()  # Its gradient has unit length, which fp16 can hold.
            gradients = torch.autograd.grad(loss, trainable, materialize_grads=True)
        return torch.cat([each.flatten() for each in gradients])


class CompileLongRuns(Callback):
    """Times the eager steps, and compiles the network once if enough of them are left."""

    def __init__(self, network: CompilableNetwork, time_limit: TimeLimit | None) -> None:
        self.network, self.time_limit, self.is_decided = network, time_limit, False
        self.steps, self.seconds = 0, 0.0
        self.has_warmed_up = False

    def on_epoch_start(self, trainer: Trainer) -> None:
        self.position = trainer.position

    def on_metrics(self, trainer: Trainer, recent: RunningMetrics) -> None:
        earlier, self.position = self.position, trainer.position
        if self.has_warmed_up:  # The first steps choose their kernels, and are far slower.
            self.steps += self.position.steps - earlier.steps
            self.seconds += self.position.seconds - earlier.seconds
        self.has_warmed_up = True
        if self.is_decided or self.steps < _LEAST_TIMED_STEPS:
            return
        self.is_decided, schedule = True, trainer.lr_schedule
        steps_left = schedule.total - schedule.steps_before(trainer.epoch) - self.position.steps
        if trainer.context.broadcast(steps_left * self.seconds / self.steps) > _SECONDS_THAT_REPAY:
            trainer.step_runner.reset()
            batch = next(iter(trainer.loader(trainer.epoch, 0))).split(trainer.config.accumulate)[0]
            with trainer.device.exact_kernels(autotune=True):
                self.network.try_compiling(batch.images, trainer.device)
            if self.time_limit:
                self.time_limit.restart_timing()
