"""Keras 3 on arrays in memory. Arguments: the work, the backend, and the precision's policy."""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np

os.environ["KERAS_BACKEND"] = sys.argv[2]
import keras
from keras import layers


def apply(steps, x):
    for step in steps:
        match step["kind"]:
            case "conv":
                window = step["kernel"], step["stride"], step["padding"]
                x = layers.Conv2D(step["output"][0], *window, use_bias=step["bias"])(x)
            case "dense":
                x = layers.Dense(step["output"][0], use_bias=step["bias"])(x)
            case "max_pool" | "avg_pool":
                pool = (
                    layers.MaxPooling2D if step["kind"] == "max_pool" else layers.AveragePooling2D
                )
                x = pool(step["size"], step["stride"], step["padding"])(x)
            case "global_pool":
                x = layers.GlobalAveragePooling2D()(x)
            case "batch_norm":
                x = layers.BatchNormalization(momentum=1 - step["momentum"])(x)
            case "dropout":
                x = layers.Dropout(step["rate"])(x)
            case "channel_dropout":
                x = layers.SpatialDropout2D(step["rate"])(x)
            case "flatten":
                x = layers.Flatten()(x)
            case "activation":
                x = layers.Activation(step["name"])(x)
            case "residual":
                x = apply(step["branch"], x) + apply(step["shortcut"], x)
    return x


class Clock(keras.callbacks.Callback):
    def on_train_begin(self, logs):
        self.epochs = []

    def on_epoch_begin(self, epoch, logs):
        self.started = time.perf_counter()

    def on_epoch_end(self, epoch, logs):
        self.epochs.append(
            {"seconds": time.perf_counter() - self.started, "val_accuracy": logs["val_accuracy"]}
        )


if __name__ == "__main__":
    keras.config.set_dtype_policy(sys.argv[3])
    work, data = (
        json.loads(Path(sys.argv[1], "work.json").read_text()),
        np.load(f"{sys.argv[1]}/data.npz"),
    )
    mean, std = np.float32(work["mean"]) * 255, np.float32(work["std"]) * 255
    x_train, x_val = ((data[key] - mean) / std for key in ("x_train", "x_val"))
    if work["backbone"] == "mobilenet_v2":
        model = keras.applications.MobileNetV2(
            x_train.shape[1:], weights=None, classes=work["classes"], classifier_activation=None
        )
    else:
        model = keras.Model(images := keras.Input(x_train.shape[1:]), apply(work["layers"], images))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(work["lr"]), loss, metrics=["accuracy"])
    options = {
        "validation_data": (x_val, data["y_val"]),
        "callbacks": [clock := Clock()],
        "verbose": 0,
    }
    model.fit(x_train, data["y_train"], work["batch_size"], work["epochs"], **options)
    print(json.dumps({"history": clock.epochs}))
