"""Any spec means the same after it has been saved and loaded."""

import subprocess
import sys
from pathlib import Path

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from test_models import HEAD, layers

from orchestrator.spec.loading import load_spec
from orchestrator.spec.yaml_text import write_yaml

lrs, fractions = st.floats(1e-9, 10), st.floats(0.01, 0.45)
awkward = ["null", "yes", "007", "1e3", "1_0", "~", "a: b", "#c", "- d", "$e", "2027-01-01", "<<"]
text = st.sampled_from(awkward) | st.text(st.characters(codec="utf-8"), min_size=1, max_size=12)


def section(required=None, **optional):
    return st.fixed_dictionaries(required or {}, optional=optional)


def named(names, **options):
    return st.sampled_from(names) | section({"name": st.sampled_from(names)}, **options)


transforms = st.sampled_from(["flip", "mixup", "cutmix", "erase", "crop", "jitter"]) | st.one_of(
    section({kind: fractions}) for kind in ("translate", "rotate", "scale")
)
specs = section(
    {
        "name": text,
        "data": section(
            {"source": st.just("mnist")},
            validation=fractions,
            scaling=st.sampled_from(["unit", "center", "standardize"]),
            augment=st.lists(transforms, max_size=3, unique_by=lambda each: str(each)[:6]),
            size=st.integers(8, 64) | st.lists(st.integers(8, 64), min_size=2, max_size=2),
        ),
        "model": section({"layers": st.lists(layers, max_size=3).map(lambda body: [*body, HEAD])}),
    },
    seed=st.integers(0, 2**31 - 1),
    train=section(
        epochs=st.integers(1, 99),
        optimizer=named(["sgd", "adam", "adamw", "muon"], lr=lrs, weight_decay=fractions),
        schedule=named(["constant", "cosine", "linear", "one_cycle", "step"], warmup=fractions),
        class_weights=st.just("balanced") | st.dictionaries(text, lrs, min_size=1, max_size=3),
        early_stopping=st.none() | section(patience=st.integers(1, 9)),
    ),
    resources=section(workers=st.sampled_from(["auto", 2, {"min": 1, "max": 4}])),
    tune=section(
        {"space": section({"train.optimizer.lr": st.just({"loguniform": [1e-5, 1]})})},
        trials=st.integers(2, 50),
        time=st.sampled_from([90, "2h", "1.5m"]),
        scheduler=st.sampled_from(["asha", "none"]),
    ),
)


@settings(max_examples=150, suppress_health_check=list(HealthCheck))
@given(specs)
def test_any_spec_survives_saving_and_loading(document):
    spec, _ = load_spec(document)
    Path("saved.yaml").write_text(write_yaml(spec.to_document()), encoding="utf-8")
    assert load_spec("saved.yaml")[0] == spec


def test_a_residual_block_is_stored_readably_whichever_schema_was_built_first():
    code = """
from orchestrator.spec.model import Residual
Residual.model_rebuild(force=True)
from orchestrator.runs.records.run import EnsembleMember
member = EnsembleMember(model={"layers": [{"residual": ["relu"]}]}, scaling="auto")
print(EnsembleMember.model_validate_json(member.model_dump_json()) == member)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True\n"
