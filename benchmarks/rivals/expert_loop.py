"""An expert's loop for a GPU: resident data, bf16, channels last, fused Adam, maybe compiled."""

import sys

import numpy as np
import torch
from torch_parts import DEVICE, make_model, print_epochs, read_work

if __name__ == "__main__":
    work = read_work(sys.argv[1])
    mean, std = (torch.tensor(work[key], device=DEVICE) * 255 for key in ("mean", "std"))
    with np.load(work["data"]) as arrays:
        data = {key: torch.from_numpy(arrays[key]).to(DEVICE) for key in arrays}
    x_train, x_val = (
        ((data[key] - mean) / std).bfloat16().permute(0, 3, 1, 2) for key in ("x_train", "x_val")
    )
    torch.backends.cudnn.benchmark = True
    model = make_model(work).to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), lr=work["lr"], fused=True)
    forward = torch.compile(model, mode="reduce-overhead") if sys.argv[2] == "compiled" else model

    def epoch():
        model.train()
        for rows in torch.randperm(len(x_train), device=DEVICE).split(work["batch_size"]):
            optimizer.zero_grad()
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = torch.nn.functional.cross_entropy(
                    forward(x_train[rows]), data["y_train"][rows]
                )
            loss.backward()
            optimizer.step()
        model.eval()
        with torch.no_grad(), torch.autocast(DEVICE, torch.bfloat16):
            answers = torch.cat([model(images).argmax(1) for images in x_val.split(1024)])
        return (answers == data["y_val"]).float().mean().item()

    print_epochs(epoch, work["epochs"])
