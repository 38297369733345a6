"""The model, the data and the loop as PyTorch's tutorials write them, for every PyTorch rival."""

import json
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import models, transforms

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ACTIVATIONS = {"relu": nn.ReLU, "sigmoid": nn.Sigmoid, "tanh": nn.Tanh, "gelu": nn.GELU}


def read_work(folder):
    return {**json.loads(Path(folder, "work.json").read_text()), "data": f"{folder}/data.npz"}


class Pictures(Dataset):
    """Serves arrays as torchvision's MNIST and CIFAR do."""

    def __init__(self, work, split):
        with np.load(work["data"]) as arrays:
            self.images, self.labels = arrays[f"x_{split}"].squeeze(), arrays[f"y_{split}"]
        steps = [transforms.ToTensor(), transforms.Normalize(work["mean"], work["std"])]
        self.transform = transforms.Compose(steps)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.images[index])), int(self.labels[index])


def make_loaders(work, batch_size=None, workers=0):
    options = {"batch_size": batch_size or work["batch_size"], "num_workers": workers}
    options |= {"persistent_workers": workers > 0, "pin_memory": DEVICE == "cuda"}
    training = DataLoader(Pictures(work, "train"), shuffle=True, **options)
    return training, DataLoader(Pictures(work, "val"), **options)


class Residual(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.branch, self.shortcut = sequence(layer["branch"]), sequence(layer["shortcut"])

    def forward(self, x):
        return self.branch(x) + self.shortcut(x)


def make_model(work):
    if work["backbone"]:
        return models.get_model(work["backbone"], num_classes=work["classes"])
    return sequence(work["layers"])


def sequence(layers):
    return nn.Sequential(*map(module, layers))


def module(layer):
    inputs, outputs = layer["input"][0], layer["output"][0]
    match layer["kind"]:
        case "conv":
            padding = {"valid": 0, "same": layer["kernel"] // 2}[layer["padding"]]
            window = layer["kernel"], layer["stride"], padding
            return nn.Conv2d(inputs, outputs, *window, bias=layer["bias"])
        case "dense":
            return nn.Linear(inputs, outputs, bias=layer["bias"])
        case "max_pool" | "avg_pool":
            pool = nn.MaxPool2d if layer["kind"] == "max_pool" else nn.AvgPool2d
            return pool(layer["size"], layer["stride"], ceil_mode=layer["padding"] == "same")
        case "global_pool":
            return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        case "batch_norm":
            return (nn.BatchNorm1d if len(layer["input"]) == 1 else nn.BatchNorm2d)(inputs)
        case "dropout":
            return nn.Dropout(layer["rate"])
        case "channel_dropout":
            return nn.Dropout2d(layer["rate"])
        case "flatten":
            return nn.Flatten()
        case "activation":
            return ACTIVATIONS[layer["name"]]()
        case "residual":
            return Residual(layer)


def train_epoch(model, optimizer, loader):
    model.train()
    for images, labels in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images.to(DEVICE)), labels.to(DEVICE)).backward()
        optimizer.step()


@torch.no_grad()
def accuracy(model, loader):
    model.eval()
    correct = total = 0
    for images, labels in loader:
        correct += (model(images.to(DEVICE)).argmax(1) == labels.to(DEVICE)).sum().item()
        total += len(labels)
    return correct / total


def accuracies(work, lr):
    """Trains a new model, and yields its validation accuracy after each epoch."""
    model, (training, validation) = make_model(work).to(DEVICE), make_loaders(work)
    optimizer = torch.optim.Adam(model.parameters(), lr=lr)
    for _ in range(work["epochs"]):
        train_epoch(model, optimizer, training)
        yield accuracy(model, validation)


def print_epochs(run_epoch, count):
    history = []
    for _ in range(count):
        started, score = time.perf_counter(), run_epoch()
        history.append({"seconds": time.perf_counter() - started, "val_accuracy": score})
    print(json.dumps({"history": history}))
