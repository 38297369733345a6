"""Ranks the likely label errors in a spec's data, and finds near duplicates across splits."""

import re

import numpy as np
from torch import Tensor

from orchestrator.auditing.features import backbone_features, backbone_input_size, gradient_features
from orchestrator.auditing.label_errors import SUSPECT, score_labels
from orchestrator.auditing.near_duplicates import find_pairs, joined_groups, sets_across_splits
from orchestrator.data.cache import load_decoded
from orchestrator.data.decoding import OnProgress
from orchestrator.data.images import LEFT_OUT, SPLITS, Indices
from orchestrator.data.labels import label_value
from orchestrator.data.leave_out import listed_rows
from orchestrator.data.seen_images import split_for_new_run
from orchestrator.data.thumbnails import thumbnail
from orchestrator.devices.hardware import best_device
from orchestrator.devices.threads import limited_threads
from orchestrator.errors import MissingWeightsError, some_of
from orchestrator.runs.per_image import AuditResult, LabelError, Review, ReviewImage
from orchestrator.search.candidates import is_small
from orchestrator.spec.root import Spec

_MOST_ERRORS_SHOWN, _MOST_SETS_SHOWN, _MOST_SHOWN_OF_A_SET = 600, 150, 12
# If a larger fraction of the images is suspect, the model is probably wrong about many of them.
_MANY_SUSPECTS = 0.1
_ARRAY_INDEX = re.compile(r"\[(\d+)\]$")


class AuditWorkflow:
    """Audits all the splits of a spec's data. The spec's model plays no part in that."""

    def __init__(self, spec: Spec, on_progress: OnProgress) -> None:
        self.spec, self.on_progress = spec, on_progress
        decoded = load_decoded(spec.data, on_progress=on_progress, task=spec.task)
        self.dataset = split_for_new_run(decoded, spec)
        self.decoded, self.splits = self.dataset.decoded, self.dataset.splits()
        self.names = self.decoded.distinct_names()
        _, height, width, channels = self.decoded.pool.images.shape
        self.shape = channels, height, width
        self.input_size = backbone_input_size(self.shape, len(self.splits))
        self.notes: list[str] = []

    @limited_threads()
    def run(self) -> tuple[AuditResult, Review]:
        """Return the findings, and the pictures of as many as a page can show."""
        rows = np.flatnonzero(self.splits != LEFT_OUT)
        features = self._features(rows)
        labels = self.decoded.pool.labels[rows]
        pairs = find_pairs(features, labels, self.on_progress, like_digits=not self.input_size)
        sets = [rows[each].tolist() for each in sets_across_splits(pairs, self.splits[rows])]
        # Near duplicates with the same wrong label would otherwise vouch for each other.
        errors = self._label_errors(rows, features, joined_groups(self.decoded.groups[rows], pairs))
        result = AuditResult(
            task=self.decoded.task,
            images=len(rows),
            label_errors=list(errors.values()),
            near_duplicates=[[self.names[row] for row in each] for each in sets] + self._leaks(),
            notes=self.notes,
        )
        return result, Review(
            self.spec.name,
            is_small(self.shape),
            self._pictures(list(errors)[:_MOST_ERRORS_SHOWN]),
            [self._pictures(each[:_MOST_SHOWN_OF_A_SET]) for each in sets[:_MOST_SETS_SHOWN]],
            [self.names[row] for row in listed_rows(self.decoded, self.spec.data)],
        )

    def _features(self, rows: Indices) -> Tensor:
        if side := self.input_size:
            device = best_device(self.spec.resources.device)
            try:
                return backbone_features(self.dataset, rows, side, device, self.on_progress)
            except MissingWeightsError as error:
                self.notes.append(
                    f"The pictures were compared only by their edges and colours, which is far "
                    f"less reliable for photos than a pretrained network: {error.reason}"
                )
        return gradient_features(self.dataset, rows, self.on_progress)

    def _label_errors(
        self, rows: Indices, features: Tensor, groups: Indices
    ) -> dict[int, LabelError]:
        """Return the suspects by their rows, with the most suspect first."""
        decoded, labels = self.decoded, self.decoded.pool.labels[rows]
        found = score_labels(decoded.task, features, labels, groups, self.on_progress)
        scores, suggested, errors = found.scores.numpy(), found.suggested.numpy(), {}
        # Otherwise the test labels would help to choose which pictures a model trains on.
        own = np.flatnonzero(self.splits[rows] != SPLITS.index("test"))
        alone = score_labels(
            decoded.task, features[own], labels[own], groups[own], self.on_progress
        )
        scores[own], suggested[own] = alone.scores.numpy(), alone.suggested.numpy()
        for at in np.argsort(-scores, kind="stable")[: np.count_nonzero(scores > SUSPECT)]:
            row = int(rows[at])
            in_array = _ARRAY_INDEX.search(self.names[row])
            errors[row] = LabelError(
                path=self.names[row],
                index=int(in_array[1]) if in_array else row,
                split=SPLITS[self.splits[row]],
                label=label_value(labels[at], decoded.classes),
                suggested=label_value(suggested[at], decoded.classes),
                score=float(scores[at]),
            )
        if unchecked := [
            decoded.classes[each] for each in sorted({*found.unchecked, *alone.unchecked})
        ]:
            self.notes.append(
                f"These labels were not checked, as each has only one image or one group of "
                f"images: {some_of(unchecked)}."
            )
        if len(errors) > _MANY_SUSPECTS * len(rows):
            self.notes.append(
                f"{len(errors) / len(rows):.0%} of the labels are suspect. Many of those are "
                f"probably right, and only hard to predict. Review the list from its top, and stop "
                f"where the labels turn out to be right."
            )
        return errors

    def _leaks(self) -> list[list[str]]:
        """Return the plain copies across splits, which were found when the data was decoded."""
        if not (audit := self.decoded.audit) or not audit.leaks.count:
            return []
        self.notes.append(
            f"Sets of plain copies across splits: {audit.leaks.count:,}. They come last among the "
            f"near duplicates and need no review, as training keeps each in only one split."
        )
        return audit.leaks.examples

    def _pictures(self, rows: list[int]) -> list[ReviewImage]:
        pool, classes = self.decoded.pool, self.decoded.classes
        return [
            ReviewImage(
                self.names[row],
                SPLITS[self.splits[row]],
                label_value(pool.labels[row], classes),
                thumbnail(pool.images[np.array([row])][0]),
            )
            for row in rows
        ]
