"""The slots that trials run in. A trial that needs more memory takes several of one device."""

from dataclasses import dataclass

_MOST_TRIALS_PER_CARD = 8
_USABLE_MEMORY = 0.9
_HEADROOM = 1.5


@dataclass(frozen=True)
class SlotPool:
    devices: int
    """GPUs, or machines."""
    slots_per_device: int
    memory: int
    """Bytes of one device."""

    @property
    def slots(self) -> int:
        return self.devices * self.slots_per_device

    def slots_for(self, needed_bytes: int) -> int:
        slots = 1
        while slots < self.slots_per_device and needed_bytes > self.memory * self.share(slots):
            slots = self.more_than(slots)
        return slots

    def more_than(self, slots: int) -> int:
        return min(2 * slots, self.slots_per_device)

    def share(self, slots: int) -> float:
        return slots / self.slots_per_device


def trials_per_card(busy_share: float, trial_bytes: int, card_bytes: int, cores: int) -> int:
    """Processes take turns on a GPU, so more of them gain only the time that it stands idle."""
    by_time = round(1 / max(busy_share, 1 / _MOST_TRIALS_PER_CARD) + 0.35)
    by_memory = int(card_bytes * _USABLE_MEMORY / (trial_bytes * _HEADROOM))
    return max(1, min(by_time, by_memory, cores))
