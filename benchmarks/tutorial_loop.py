"""The rival: PyTorch as its tutorials write it, with a DataLoader and default settings.

Trains the network of specs/cnn.yaml on a split of the same size, and prints its epochs as JSON.
"""

import argparse
import json
import tempfile
import time
from importlib.resources import files
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, random_split
from torchvision import datasets, transforms
from torchvision.datasets.utils import extract_archive


def load_mnist():
    with tempfile.TemporaryDirectory() as root:
        (raw := Path(root, "MNIST", "raw")).mkdir(parents=True)
        for archive in Path(files("orchestrator") / "data" / "mnist").glob("*.gz"):
            extract_archive(archive, raw)
        return datasets.MNIST(root, transform=transforms.ToTensor())


def build_cnn():
    return nn.Sequential(
        nn.Conv2d(1, 64, 3), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(64, 64, 3), nn.ReLU(), nn.MaxPool2d(2),
        nn.Flatten(), nn.Linear(1600, 64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 10),
    )  # fmt: skip


def train(epochs, loaders):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    training, validation = random_split(load_mnist(), [54_000, 6_000])
    options = {"batch_size": 64, "num_workers": loaders, "persistent_workers": loaders > 0}
    training_loader = DataLoader(training, shuffle=True, **options)
    validation_loader = DataLoader(validation, **options)
    model = build_cnn().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    loss_function = nn.CrossEntropyLoss()
    for _ in range(epochs):
        started = time.perf_counter()
        model.train()
        for images, labels in training_loader:
            optimizer.zero_grad()
            loss_function(model(images.to(device)), labels.to(device)).backward()
            optimizer.step()
        model.eval()
        correct = 0
        with torch.no_grad():
            for images, labels in validation_loader:
                correct += (model(images.to(device)).argmax(1) == labels.to(device)).sum().item()
        yield {"seconds": time.perf_counter() - started, "val_accuracy": correct / len(validation)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--loaders", type=int, default=0)
    arguments = parser.parse_args()
    print(json.dumps({"history": list(train(arguments.epochs, arguments.loaders))}))
