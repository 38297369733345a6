"""Loading the spec that `check` or `submit` is about to use."""

from collections.abc import Mapping
from typing import Any

from orchestrator.runs.trust import comes_from_a_run, require_trusted, trust
from orchestrator.spec.loading import Origin, SpecSource, load_spec
from orchestrator.spec.root import Spec


def load_trusted_spec(
    source: SpecSource, overrides: Mapping[str, Any], trust_code: bool
) -> tuple[Spec, Origin]:
    """Loads a spec, and refuses it if it would execute code from a run that is not trusted."""
    spec, origin = load_spec(source, overrides)
    if trust_code:
        trust([spec.model])
    elif comes_from_a_run(spec.model, origin):
        require_trusted([spec.model])
    return spec, origin
