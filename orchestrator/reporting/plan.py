"""Describes what is about to run: the data, the layers and the hardware."""

from collections.abc import Iterator, Sequence

from orchestrator.errors import some_of
from orchestrator.reporting.console import (
    TextConsole,
    counted,
    duration,
    measurement,
    rich_table,
    setting,
)
from orchestrator.runs.records.base import format_shape
from orchestrator.runs.records.data import Audit, DataSummary, is_imbalanced
from orchestrator.runs.records.run import Placement, RunPlan
from orchestrator.runs.records.search import AutoPlan
from orchestrator.spec.data import TaskName

_MAX_CLASSES_LISTED = 30
_MAX_EXAMPLES = 5
_FLAT_PIXELS = 0.02


def show_plan(console: TextConsole, plan: RunPlan) -> None:
    """Prints the splits, the layer table, how the data was read, and any warnings about it."""
    data = plan.data
    counts = ", ".join(f"{data.count(split):,} {split}" for split in data.class_counts)
    shape, outputs = format_shape(data.shape), describe_outputs(data.task, data.classes)
    console.say((plan.name, "bold"), f" on {data.source} ({shape}, {outputs}): {counts}")
    if plan.auto:
        console.show(
            rich_table(("Candidate", ">Input size", "Judged by"), candidate_rows(plan.auto))
        )
        if missing := len(plan.auto.missing_weights):
            console.note(f"{counted(missing, 'candidate')} left out for lack of weights.")
    else:
        _show_layers(console, plan)
    if decisions := _describe_reading(data):
        console.say(decisions)
    for warning in data_warnings(data):
        console.note(warning)


def describe_outputs(task: TaskName, names: Sequence[str]) -> str:
    """Says what a model predicts, as in "10 classes", "3 tags" or "regression of age"."""
    if task == "regression":
        return f"regression of {some_of(names)}"
    return counted(len(names), "tag") if task == "multilabel" else f"{len(names)} classes"


def output_rows(data: DataSummary) -> tuple[list[str], list[list[str]]]:
    """Returns the headers and the cells of a table with a row for each class, tag or target."""
    if scaling := data.target_scaling:
        headers = ["Target", ">Training mean", ">Standard deviation"]
        columns = [list(map(measurement, each)) for each in (scaling.mean, scaling.std)]
    else:
        kind = "Tag" if data.task == "multilabel" else "Class"
        headers = [kind, *(f">{split.title()}" for split in data.class_counts)]
        columns = [[f"{count:,}" for count in each] for each in data.class_counts.values()]
    return headers, list(map(list, zip(data.classes, *columns, strict=True)))


def _show_layers(console: TextConsole, plan: RunPlan) -> None:
    layers = rich_table(("Layer", "Options", ">Output", ">Parameters"))
    for row in plan.layers:
        parameters = f"{row.parameters:,}" if row.parameters else ""
        layers.add_row("  " * row.depth + row.name, row.detail, format_shape(row.shape), parameters)
    layers.add_row("Total", "", "", f"{plan.parameters:,}", style="bold")
    console.show(layers)


def candidate_rows(auto: AutoPlan) -> list[tuple[str, str, str]]:
    """Returns each candidate's name, its input size, and how the race would train it."""
    ways = {True: "a head on frozen features", False: "fine-tuning"}
    return [
        (
            each.name,
            str(each.side),
            ways[each.starts_frozen] if each.backbone else "training from scratch",
        )
        for each in auto.candidates
    ]


def show_estimate(console: TextConsole, plan: RunPlan) -> None:
    """Prints how long the run would take on this machine, and how that was worked out."""
    if not plan.estimate:
        return
    how = (
        "on this machine, by timing it"
        if plan.estimate.is_measured
        else "on this machine's cores, by counting operations; --measure times the real device"
    )
    console.say(f"Estimated time: {duration(plan.estimate.seconds)} {how}")


def show_data(console: TextConsole, data: DataSummary) -> None:
    """Prints the images' sizes, the pixels' statistics, and each class's images by split."""
    for line in filter(None, (describe_sizes(data), describe_pixels(data))):
        console.say(line)
    headers, rows = output_rows(data)
    classes = rich_table(headers, rows[:_MAX_CLASSES_LISTED])
    if len(rows) > _MAX_CLASSES_LISTED:
        classes.add_row(f"and {len(rows) - _MAX_CLASSES_LISTED} more", style="dim")
    console.show(classes)


def _describe_reading(data: DataSummary) -> str | None:
    """Gives what was decided about the user's own data, as the settings that would state it."""
    if not (data.audit and data.reading):
        return None
    decided = data.reading.model_dump(
        mode="json", exclude_none=True, exclude={"dtype", "label_unit"}
    )
    origin = f" from {file}," if (file := decided.pop("label_file", None)) else ""
    if separator := data.reading.tag_separator:
        decided["tag_separator"] = f'"{separator}"'
    if span := data.reading.pixel_range:
        decided["pixel_range"] = f"[{span[0]:g}, {span[1]:g}]"
    if spans := decided.get("band_ranges"):
        decided["band_ranges"] = f"[{some_of([f'[{low:g}, {high:g}]' for low, high in spans])}]"
    return f"Read{origin} with " + ", ".join(f"{key}: {setting(v)}" for key, v in decided.items())


def describe_pixels(data: DataSummary) -> str:
    """Formats the mean and the standard deviation of each channel."""
    mean, std = (", ".join(f"{each:.4f}" for each in values) for values in (data.mean, data.std))
    return f"Training pixels, from 0 to 1: mean {mean}; standard deviation {std}"


def describe_sizes(data: DataSummary) -> str | None:
    """Says which sizes the user's own images have. Built-in data gives None."""
    if not (audit := data.audit):
        return None
    smallest, largest, now = map(format_shape, (audit.smallest, audit.largest, data.shape[1:]))
    resized = "" if smallest == largest == now else f", and are used at {now}"
    if audit.sizes > 1:
        return f"The images have {audit.sizes:,} sizes, from {smallest} to {largest}{resized}"
    return f"The images have the size {smallest}{resized}"


def data_warnings(data: DataSummary) -> Iterator[str]:
    """Yields a warning for each problem in the data, such as a missing class or a leak."""
    kinds = "tags" if data.task == "multilabel" else "classes"
    for split, counts in data.class_counts.items():
        if absent := [name for name, count in zip(data.classes, counts, strict=True) if not count]:
            how_many = f"{len(absent)} of the {len(counts)} {kinds}"
            yield f"{how_many} have no {split} image: {some_of(absent)}."
    if data.task == "multiclass" and is_imbalanced(counts := data.class_counts["train"]):
        sizes = [each for each in zip(counts, data.classes, strict=True) if each[0]]
        (fewest, rarest), (most, commonest) = min(sizes), max(sizes)
        yield (
            f"The classes are imbalanced, from {fewest:,} training images ({rarest}) to {most:,} "
            f"({commonest}). train.class_weights and train.metric can allow for that."
        )
    if max(data.std) < _FLAT_PIXELS:
        yield "The pixels hardly vary. Do the images use only a small part of their range?"
    if data.left_out:
        counts_by_split = ", ".join(f"{count:,} {split}" for split, count in data.left_out.items())
        yield f"Images that data.leave_out names are not used: {counts_by_split}."
    if data.audit:
        yield from _audit_warnings(data.audit)


def _audit_warnings(audit: Audit) -> Iterator[str]:
    straddles = "in more than one of the source's own splits, which flatters the scores"
    listings = (
        (audit.skipped, "picture", "skipped as unreadable", ": "),
        (audit.copied, "picture", "found more than once; copies always share a split", " = "),
        (audit.leaks, "picture", "in more than one split, and kept only in the later one", " = "),
        (audit.conflicts, "picture", "under more than one label", " = "),
        (audit.straddling, "group", straddles, ", "),
    )
    for listed, noun, what, separator in listings:
        if listed.count:
            lines = [separator.join(each) for each in listed.examples[:_MAX_EXAMPLES]]
            lines += ["and more, which check --json lists"] * (listed.count > len(lines))
            yield "\n  ".join([f"{counted(listed.count, noun)} {what}:", *lines])
    if audit.copies and not (audit.copied.count or audit.leaks.count or audit.conflicts.count):
        yield f"{counted(audit.copies, 'image')} found twice. Copies always share a split."
    yield from audit.notes


def describe_placement(placement: Placement) -> str:
    """Says what runs the training, with how many workers, and on which hardware."""
    each = "one GPU" if placement.device == "cuda" else counted(placement.threads, "thread")
    if placement.trial_workers > 1:
        each_trial = f"each on Ray Train with {placement.trial_workers} workers of {each}"
    else:
        each_trial = f"with {each} each"
    at_once = f"{counted(placement.workers, 'trial')} at a time, {each_trial}"
    if placement.device == "cuda" and placement.trial_workers == 1:
        at_once = f"on {counted(placement.workers, 'GPU')}, with as many trials to each as pays"
    workers = counted(placement.workers, "worker")
    workers = f"{placement.least_workers} to {workers}" if placement.least_workers else workers
    nodes = f"{counted(placement.nodes, 'node')}, " if placement.is_cluster else ""
    how = {
        "process": f"Training in this process, on {each}",
        "ray_train": f"Training on Ray Train, with {workers} of {each} each",
        "ray_tune": f"Training on Ray Tune, {at_once}",
    }
    return f"{how[placement.runner]} ({nodes}{placement.hardware}, {placement.precision})"
