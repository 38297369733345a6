"""Ray Train as its PyTorch guide shows it. Arguments: the work, and the workers."""

import json
import sys
import tempfile
import time
from pathlib import Path

import ray
import ray.train.torch
import torch
from torch_parts import DEVICE, accuracy, make_loaders, make_model, read_work, train_epoch


def train(work):
    context = ray.train.get_context()
    loaders = make_loaders(work, work["batch_size"] // context.get_world_size())
    training, validation = map(ray.train.torch.prepare_data_loader, loaders)
    model = ray.train.torch.prepare_model(make_model(work))
    optimizer, history = torch.optim.Adam(model.parameters(), lr=work["lr"]), []
    for epoch in range(work["epochs"]):
        started = time.perf_counter()
        if context.get_world_size() > 1:
            training.sampler.set_epoch(epoch)
        train_epoch(model, optimizer, training)
        score = accuracy(model, validation)
        history.append({"seconds": time.perf_counter() - started, "val_accuracy": score})
        with tempfile.TemporaryDirectory() as folder:
            torch.save(model.state_dict(), Path(folder, "model.pt"))
            ray.train.report({"history": history}, ray.train.Checkpoint.from_directory(folder))


if __name__ == "__main__":
    ray.init(
        include_dashboard=False,
        runtime_env={"env_vars": {"PYTHONPATH": str(Path(__file__).parent)}},
    )
    with tempfile.TemporaryDirectory() as storage:
        result = ray.train.torch.TorchTrainer(
            train,
            train_loop_config=read_work(sys.argv[1]),
            scaling_config=ray.train.ScalingConfig(
                num_workers=int(sys.argv[2]), use_gpu=DEVICE == "cuda"
            ),
            run_config=ray.train.RunConfig(storage_path=storage),
        ).fit()
    print(json.dumps({"history": result.metrics["history"]}))
