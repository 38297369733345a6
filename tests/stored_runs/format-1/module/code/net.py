from torch import nn


def small(classes, width):
    return nn.Sequential(
        nn.AvgPool2d(4), nn.Flatten(), nn.Linear(49, width), nn.ReLU(), nn.Linear(width, classes)
    )
