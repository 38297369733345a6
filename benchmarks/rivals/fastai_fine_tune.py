"""fastai's `fine_tune` on a folder with train/ and test/, as its tutorial shows it."""

import json
import sys
from pathlib import Path

from fastai.vision.all import (
    ImageDataLoaders,
    Resize,
    accuracy,
    get_image_files,
    set_seed,
    vision_learner,
)

folder, backbone, epochs = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
set_seed(0)
loaders = ImageDataLoaders.from_folder(folder / "train", valid_pct=0.1, item_tfms=Resize(224))
learner = vision_learner(loaders, backbone, metrics=accuracy, path=".")
with learner.no_bar(), learner.no_logging():
    learner.fine_tune(epochs)
    test = loaders.test_dl(get_image_files(folder / "test"), with_labels=True)
    print(json.dumps({"test": {"accuracy": learner.validate(dl=test)[1]}}))
