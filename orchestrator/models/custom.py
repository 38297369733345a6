"""The user's own `nn.Module`, from their file."""

import ast
import inspect
import sys
import traceback
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from types import ModuleType

from torch import nn

from orchestrator.devices.global_state import seeded
from orchestrator.errors import OrchestratorError, SpecError, explain
from orchestrator.runs.records.base import Shape
from orchestrator.spec.base import suggest
from orchestrator.spec.model import ModelSpec
from orchestrator.storage.locations import locate

PATH = "model.module"


def read_code(model: ModelSpec) -> bytes:
    file = model.module_file
    try:
        return locate(file).read_bytes()
    except OSError as error:
        raise SpecError(PATH, f"cannot read {file}: {error.strerror or error}") from None


def make_module(model: ModelSpec, shape: Shape, classes: int) -> nn.Module:
    """Its maker gets `model.args`, and those facts about the data that it asks for by name."""
    file, _, name = str(model.module).rpartition(":")
    with blaming(model):
        names = vars(_run(read_code(model), file))
        if not callable(maker := names.get(name)):
            own = (key for key, each in names.items() if callable(each) and key[0] != "_")
            raise SpecError(PATH, f"{file} has no '{name}'; {suggest(name, own)}")
        facts = {
            **dict.fromkeys(("classes", "num_classes", "n_classes"), classes),
            **dict.fromkeys(("channels", "in_channels", "in_chans"), shape[0]),
            **dict.fromkeys(("shape", "input_shape"), shape),
        }
        asked = {key: facts[key] for key in inspect.signature(maker).parameters if key in facts}
        network = maker(**asked | model.args)
    if not isinstance(network, nn.Module):
        raise SpecError(PATH, f"{name} gives a {type(network).__name__}, not an nn.Module")
    return network


@contextmanager
def blaming(model: ModelSpec) -> Iterator[None]:
    """Retells a failure in code that is not ours, with its line in the user's file."""
    try:
        yield
    except OrchestratorError:
        raise
    except (Exception, SystemExit) as error:
        file = model.module_file
        lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == file]
        where = f"{locate(file).name}:{lines[-1]}: " if lines else ""
        raise SpecError(f"model.{model.kind}", f"{where}{explain(error)}") from None


@lru_cache(maxsize=4)
def _run(code: bytes, file: str) -> ModuleType:
    _refuse_neighbours(code, Path(file))
    module = ModuleType(f"orchestrator_model_{zlib.crc32(code):08x}")
    module.__file__ = file
    sys.modules[module.__name__] = module  # Dataclasses look their module up.
    # The file runs only once, so what it draws or seeds must not reach the first weights.
    with seeded(0):
        exec(compile(code, file, "exec"), vars(module))
    return module


def _refuse_neighbours(code: bytes, file: Path) -> None:
    """Importing one may work today, from this folder, but the run keeps only this file."""
    for node in ast.walk(ast.parse(code, file)):
        names = [each.name for each in node.names] if isinstance(node, ast.Import) else []
        for name in [node.module or ""] if isinstance(node, ast.ImportFrom) else names:
            top = file.with_name(name.partition(".")[0] or "__init__")
            if top.with_suffix(".py").exists() or (top / "__init__.py").exists():
                raise SpecError(
                    PATH, f"it imports its neighbour {top.name}; move that into {file.name}"
                )
