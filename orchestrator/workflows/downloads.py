"""Downloads what a run needs on a login node, as a cluster's compute nodes may have no internet."""

from contextlib import suppress

from orchestrator.data.decoding import OnProgress
from orchestrator.data.sources.kinds import source_paths
from orchestrator.errors import MissingWeightsError
from orchestrator.launchers.local import LocalLauncher
from orchestrator.search.candidates import BACKBONES
from orchestrator.spec.model import ModelSpec
from orchestrator.spec.root import Spec
from orchestrator.spec.space import searched_models
from orchestrator.storage.locations import is_url
from orchestrator.training.plan import decode_data
from orchestrator.workflows.auto import WeightFetcher


def download_for_nodes(spec: Spec, on_progress: OnProgress) -> None:
    """Put a built-in dataset and any pretrained weights into the caches that the nodes share.

    The user's own data is left to the job, because heavy work is not welcome on a login node.
    """
    if spec.data.is_built_in:
        decode_data(spec, on_progress)
    elif not any(is_url(str(path)) for path in (spec.data.path, spec.data.test_path)):
        source_paths(spec.data)  # A wrong path is better found before the wait in the queue.
    weights = WeightFetcher(LocalLauncher(), on_progress)
    weights.fetch_all(searched_models(spec))
    # The job chooses among these by its node's speed, and skips any whose weights are missing.
    for name in BACKBONES if spec.model.auto else ():
        with suppress(MissingWeightsError):
            weights.fetch_all([ModelSpec(backbone=name)])
