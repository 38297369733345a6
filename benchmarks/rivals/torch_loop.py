"""A PyTorch loop as the tutorials write it. Arguments: the work, and the DataLoader's workers."""

import sys

import torch
from torch_parts import (
    DEVICE,
    accuracy,
    make_loaders,
    make_model,
    print_epochs,
    read_work,
    train_epoch,
)

if __name__ == "__main__":
    work = read_work(sys.argv[1])
    model, (training, validation) = (
        make_model(work).to(DEVICE),
        make_loaders(work, workers=int(sys.argv[2])),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=work["lr"])

    def epoch():
        train_epoch(model, optimizer, training)
        return accuracy(model, validation)

    print_epochs(epoch, work["epochs"])
