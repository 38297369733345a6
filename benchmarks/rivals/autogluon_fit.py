"""AutoGluon's `MultiModalPredictor` on a folder with train/ and test/, within a time limit."""

import json
import sys
from pathlib import Path

import pandas as pd
from autogluon.multimodal import MultiModalPredictor


def table(split):
    files = sorted((folder / split).glob("*/*"))
    return pd.DataFrame({"image": map(str, files), "label": [each.parent.name for each in files]})


folder, backbone, seconds = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
predictor = MultiModalPredictor(label="label", path="autogluon", verbosity=0)
predictor.fit(
    table("train"),
    presets="medium_quality",
    hyperparameters={"model.timm_image.checkpoint_name": backbone},
    time_limit=seconds,
)
print("\n" + json.dumps({"test": predictor.evaluate(table("test"), metrics=["accuracy"])}))
