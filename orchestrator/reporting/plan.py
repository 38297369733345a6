"""What is about to run: the data, the layers, and where."""

from orchestrator.reporting.console import TextConsole, counted, new_table
from orchestrator.runs.records import DataSummary, Outline, Placement, format_shape

_MOST_CLASSES_LISTED = 30


def show_outline(console: TextConsole, outline: Outline) -> None:
    data = outline.data
    counts = ", ".join(f"{data.count(split):,} {split}" for split in data.class_counts)
    shape, classes = format_shape(data.shape), len(data.classes)
    console.say((outline.name, "bold"), f" on {data.source} ({shape}, {classes} classes): {counts}")
    layers = new_table("Layer", "Options", ">Output", ">Parameters")
    for row in outline.layers:
        parameters = f"{row.parameters:,}" if row.parameters else ""
        layers.add_row("  " * row.depth + row.name, row.detail, format_shape(row.shape), parameters)
    layers.add_row("Total", "", "", f"{outline.parameters:,}", style="bold")
    console.show(layers)
    for warning in data_warnings(data):
        console.say(("Note: ", "yellow"), warning)


def show_data(console: TextConsole, data: DataSummary) -> None:
    mean, std = (", ".join(f"{each:.4f}" for each in values) for values in (data.mean, data.std))
    console.say(f"Training pixels, from 0 to 1: mean {mean}; standard deviation {std}")
    classes = new_table("Class", *(f">{split.title()}" for split in data.class_counts))
    rows = list(zip(data.classes, *data.class_counts.values(), strict=True))
    for name, *counts in rows[:_MOST_CLASSES_LISTED]:
        classes.add_row(name, *(f"{count:,}" for count in counts))
    if len(rows) > _MOST_CLASSES_LISTED:
        classes.add_row(f"and {len(rows) - _MOST_CLASSES_LISTED} more", style="dim")
    console.show(classes)


def data_warnings(data: DataSummary) -> list[str]:
    return [
        f"{absent} of the {len(counts)} classes have no {split} image."
        for split, counts in data.class_counts.items()
        if (absent := counts.count(0))
    ]


def describe_placement(placement: Placement) -> str:
    each = "one GPU" if placement.device == "cuda" else counted(placement.threads, "thread")
    if placement.trial_workers > 1:
        each_trial = f"each on Ray Train with {placement.trial_workers} workers of {each}"
    else:
        each_trial = f"with {each} each"
    at_once = f"{counted(placement.workers, 'trial')} at a time, {each_trial}"
    if placement.device == "cuda" and placement.trial_workers == 1:
        at_once = f"on {counted(placement.workers, 'GPU')}, with as many trials to each as pays"
    how = {
        "process": f"Training in this process, on {each}",
        "ray_train": f"Training on Ray Train, with {placement.workers} workers of {each} each",
        "ray_tune": f"Training on Ray Tune, {at_once}",
    }
    return f"{how[placement.runner]} ({placement.hardware}, {placement.precision})"
