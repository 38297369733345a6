"""Lightning at its defaults."""

import json
import sys
import tempfile
import time

import lightning
import torch
from torch_parts import make_loaders, make_model, read_work


class Classifier(lightning.LightningModule):
    def __init__(self, work):
        super().__init__()
        self.model, self.lr, self.epochs = make_model(work), work["lr"], []

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("accuracy", (self.model(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.lr)

    def on_train_epoch_start(self):
        self.started = time.perf_counter()

    def on_train_epoch_end(self):
        accuracy = self.trainer.callback_metrics["accuracy"].item()
        self.epochs.append(
            {"seconds": time.perf_counter() - self.started, "val_accuracy": accuracy}
        )


if __name__ == "__main__":
    model = Classifier(work := read_work(sys.argv[1]))
    with tempfile.TemporaryDirectory() as logs:
        lightning.Trainer(max_epochs=work["epochs"], default_root_dir=logs).fit(
            model, *make_loaders(work)
        )
    print("\n" + json.dumps({"history": model.epochs}))
