from dataclasses import replace

import pytest
from helpers import NOISY_LAYERS, tiny

from orchestrator import InputError, check
from orchestrator.launchers.placement import Machine, choose_placement
from orchestrator.spec.loading import load_spec

LAPTOP = Machine("cpu", "A laptop", "fp32", cores=8, gpus=0, memory=16 * 10**9)
SERVER = Machine("cuda", "A GPU", "bf16", cores=32, gpus=4, memory=80 * 10**9)
SEARCH = {"tune": {"trials": 4, "space": {"train.epochs": {"integer": [1, 9]}}}}


def placed(machine, overrides, source=None):
    source = source or tiny()
    return choose_placement(
        load_spec(source, overrides)[0], check(source, overrides=overrides).data, machine
    )


@pytest.mark.parametrize(
    ("machine", "overrides", "expected"),
    [
        (LAPTOP, {}, ("process", 1, 8)),
        (LAPTOP, {"resources.workers": 2}, ("ray_train", 2, 4)),
        (LAPTOP, SEARCH, ("ray_tune", 4, 2)),
        (replace(LAPTOP, memory=2.5 * 10**9), SEARCH, ("ray_tune", 2, 4)),
        (LAPTOP, {"resources.workers": 4, **SEARCH}, ("ray_tune", 2, 1)),
        (SERVER, {}, ("process", 1, 32)),
    ],
)
def test_work_goes_where_it_pays(machine, overrides, expected):
    placement = placed(machine, overrides)
    assert (placement.runner, placement.workers, placement.threads) == expected


@pytest.mark.parametrize(
    ("machine", "overrides", "message"),
    [
        (SERVER, {"resources.workers": 8}, "asks for 8 GPUs, but this machine has 4"),
        (
            SERVER,
            {"resources.workers": 4, "model.layers": NOISY_LAYERS, "train.batch_size": 3},
            "and one for each GPU",
        ),
        (LAPTOP, {"resources.workers": 500}, "500 workers, but this machine has 8 cores"),
        (LAPTOP, {"train.precision": "bf16"}, "no fast bf16"),
        (LAPTOP, {"model.layers": NOISY_LAYERS, "train.batch_size": 1}, "at least two images"),
        (LAPTOP, {"model.layers": [{"dense": 2e6}, {"dense": 10}]}, "this network needs at least"),
        (
            LAPTOP,
            {"model.layers.0.conv": 1e4, "data.limit": None, "train.batch_size": 1e4},
            "train.accumulate splits it",
        ),
    ],
)
def test_what_the_machine_cannot_do_is_refused(machine, overrides, message):
    with pytest.raises(InputError, match=message):
        placed(machine, overrides)
