"""torchvision's ImageFolder and a DataLoader. Arguments: work, pictures, workers, task."""

import json
import sys

import torch
from torch.utils.data import DataLoader, random_split
from torch_parts import accuracy, make_model, print_epochs, read_work, train_epoch
from torchvision import datasets, transforms

if __name__ == "__main__":
    work, workers = read_work(sys.argv[1]), int(sys.argv[3])
    steps = [
        transforms.Grayscale(),
        transforms.ToTensor(),
        transforms.Normalize(work["mean"], work["std"]),
    ]
    pictures, model = datasets.ImageFolder(sys.argv[2], transforms.Compose(steps)), make_model(work)
    options = {"num_workers": workers, "persistent_workers": workers > 0}
    if sys.argv[4] == "predict":
        with torch.no_grad():
            answers = [
                model.eval()(x).softmax(1).max(1) for x, _ in DataLoader(pictures, 256, **options)
            ]
        print(
            json.dumps({"labels": [label for each in answers for label in each.indices.tolist()]})
        )
        sys.exit()
    training, validation = random_split(pictures, [0.9, 0.1])
    training = DataLoader(training, work["batch_size"], shuffle=True, **options)
    validation = DataLoader(validation, work["batch_size"], **options)
    optimizer = torch.optim.Adam(model.parameters(), lr=work["lr"])

    def epoch():
        train_epoch(model, optimizer, training)
        return accuracy(model, validation)

    print_epochs(epoch, work["epochs"])
