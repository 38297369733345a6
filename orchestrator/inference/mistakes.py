"""Sorts a model's results for the report: its mistakes by class, and precision against recall."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from orchestrator.runs.gallery import ClassMistakes, Confusion, GalleryImage, PrecisionRecall
from orchestrator.runs.per_image import ImageResult, LabelValue

_MOST_CLASSES, _MOST_CONFUSIONS = 20, 6
# Each confusion shows up to the first number of pictures, and the page about the second in all.
_MOST_EXAMPLES, _MOST_PICTURES = 24, 360
_MOST_CURVES, _MOST_POINTS = 10, 400


def mistakes_by_class(
    results: Sequence[ImageResult], shown: Callable[[list[int]], list[GalleryImage]]
) -> list[ClassMistakes]:
    """Group the mistakes by class or tag, and then by confusion. `shown` makes their pictures."""
    found = defaultdict[str, defaultdict[str, list[int]]](lambda: defaultdict(list))
    for at in sorted(range(len(results)), key=lambda at: -results[at].error):
        for name, title in _confusions(results[at]):
            found[name][title].append(at)
    mistakes = Counter({name: sum(map(len, each.values())) for name, each in found.items()})
    commonest = {
        name: sorted(found[name].items(), key=lambda each: -len(each[1]))[:_MOST_CONFUSIONS]
        for name, _ in mistakes.most_common(_MOST_CLASSES)
    }
    examples = min(_MOST_EXAMPLES, _MOST_PICTURES // max(1, sum(map(len, commonest.values()))))
    images = Counter(name for each in results for name in _names(each.label))
    return [
        ClassMistakes(
            name,
            images[name],
            mistakes[name],
            [Confusion(title, len(each), shown(each[:examples])) for title, each in confusions],
        )
        for name, confusions in commonest.items()
    ]


def precision_recall_curves(results: Sequence[ImageResult]) -> list[PrecisionRecall]:
    """Return the curves of both of two classes, or of the commonest tags. Others have none."""
    if not results[0].probabilities:
        return []
    counts = Counter(name for each in results for name in _names(each.label))
    return [_curve(name, results) for name, _ in counts.most_common(_MOST_CURVES)]


def _curve(name: str, results: Sequence[ImageResult]) -> PrecisionRecall:
    truths = np.array([name in _names(each.label) for each in results])
    answers = np.array([name in _names(each.prediction) for each in results])
    probabilities = np.array([each.probabilities[name] for each in results])
    # Images with equal probabilities pass a threshold together.
    given = np.unique(-probabilities, return_counts=True)[1].cumsum()
    given = given[np.unique(np.linspace(0, len(given) - 1, _MOST_POINTS).round().astype(int))]
    hits, right = truths[np.argsort(-probabilities)].cumsum()[given - 1], (truths & answers).sum()
    point = (right / truths.sum(), right / answers.sum()) if answers.any() else None
    return PrecisionRecall(name, (hits / truths.sum()).tolist(), (hits / given).tolist(), point)


def _confusions(result: ImageResult) -> Iterator[tuple[str, str]]:
    """Yield the class or the tag that each of an image's mistakes concerns, and its kind."""
    true, given = _names(result.label), _names(result.prediction)
    if isinstance(result.label, list):
        yield from ((tag, "Missed") for tag in true if tag not in given)
        yield from ((tag, "Given wrongly") for tag in given if tag not in true)
    elif true != given:
        yield true[0], f"Taken for {given[0]}"


def _names(label: LabelValue) -> list[str]:
    """Return a label's class or tags. Numbers have none."""
    if isinstance(label, list):
        return label
    return [label] if isinstance(label, str) else []
