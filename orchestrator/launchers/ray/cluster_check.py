"""Finds out, on a cluster's head, which packages a job has to install there.

The client sends this file as a job of its own, before it knows anything about the cluster. So it
runs on Python 3.10, and imports only the standard library and `packaging`, which Ray needs too.
Its arguments are the Python versions that will do, and then the requirements. It prints one line
of JSON.
"""

import json
import platform
import subprocess
import sys
from importlib import metadata

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

_NEVER_INSTALLED = ("ray", "torch")
_NEVER_REPLACED = (*_NEVER_INSTALLED, "torchvision")
# A cluster without a network should be told so in seconds, and not after pip's usual retries.
_DRY_RUN = "install --dry-run --quiet --report - --retries 1 --disable-pip-version-check --no-input"


class UnfitClusterError(Exception):
    """The cluster cannot run a job until its owner changes it."""


def packages_to_install(pythons: str, requirements: list[Requirement]) -> list[str]:
    """Return an exact version of every package that is missing or too old, and of no other."""
    if not SpecifierSet(pythons).contains(python := platform.python_version(), prereleases=True):
        raise UnfitClusterError(f"the cluster has Python {python}, and a job needs Python{pythons}")
    for each in requirements:
        _require_if_irreplaceable(each)
    lacking = sorted({str(unmet) for each in requirements for unmet in _unmet(each)})
    return _resolve(requirements, lacking) if lacking else []


def describe_failed_setup(machine: str, message: str) -> str:
    """Shorten Ray's report of a `runtime_env` that it could not set up, and say what to do."""
    return (
        f"{machine} cannot install what the job needs: {_pip_errors(message)}\n"
        f"Let every node reach a package index, or install this package's dependencies there"
    )


def _pip_errors(output: str) -> str:
    """Return the lines in which pip says why it failed, or else the last line."""
    lines = [line.strip() for line in output.strip().splitlines()]
    errors = [line.removeprefix("ERROR: ") for line in lines if line.startswith("ERROR: ")]
    return "; ".join(list(dict.fromkeys(errors))[:2] or lines[-1:])


def _installed_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _is_met(requirement: Requirement) -> bool:
    version = _installed_version(requirement.name)
    return version is not None and requirement.specifier.contains(version, prereleases=True)


def _require_if_irreplaceable(requirement: Requirement) -> None:
    """Refuse to touch Ray and PyTorch, which are built for the cluster's daemons and drivers."""
    name, needed = requirement.name, f"{requirement.name}{requirement.specifier}"
    if name not in _NEVER_REPLACED or _is_met(requirement):
        return
    if version := _installed_version(name):
        raise UnfitClusterError(
            f"the cluster has {name} {version}, and a job needs {needed}. A job never replaces "
            f"it, so change it on every node"
        )
    if name in _NEVER_INSTALLED:
        raise UnfitClusterError(
            f"the cluster's head has no {name} in {sys.executable}. Install {needed} on every "
            f"node, in the build that suits its hardware"
        )
    # PyPI's torchvision cannot be imported beside a build such as 2.14.1+cpu.
    if "+" in (torch := _installed_version("torch") or ""):
        raise UnfitClusterError(
            f"the cluster has torch {torch} and no {name}. Install {needed} on every node, from "
            f"the index that its torch came from"
        )


def _unmet(requirement: Requirement) -> list[Requirement]:
    """Return the requirement if it is not met, or else what its extras lack."""
    if not _is_met(requirement):
        return [requirement]
    return [
        unmet
        for each in map(Requirement, metadata.requires(requirement.name) or [])
        if each.marker and any(each.marker.evaluate({"extra": x}) for x in requirement.extras)
        for unmet in _unmet(Requirement(str(each).partition(";")[0]))
    ]


def _resolve(requirements: list[Requirement], lacking: list[str]) -> list[str]:
    """Ask pip what it would install, with the cluster's own index settings."""
    versions = {name: _installed_version(name) for name in _NEVER_REPLACED}
    pins = [f"{name}=={version}" for name, version in versions.items() if version]
    command = [sys.executable, "-m", "pip", *_DRY_RUN.split(), *map(str, requirements), *pins]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        names = " ".join(f"'{each}'" for each in lacking)
        raise UnfitClusterError(
            f"the cluster lacks packages that pip cannot install there: "
            f"{_pip_errors(done.stderr)}\nLet the nodes reach a package index, or run this on "
            f"every node: pip install {names}"
        )
    chosen = (each["metadata"] for each in json.loads(done.stdout)["install"])
    return sorted(f"{each['name']}=={each['version']}" for each in chosen)


def main(pythons: str, *requirements: str) -> int:
    """Print the answer, and return the exit status."""
    try:
        packages = packages_to_install(pythons, list(map(Requirement, requirements)))
    except UnfitClusterError as error:
        print(json.dumps({"refusal": str(error)}))
        return 1
    print(json.dumps({"python": sys.executable, "packages": packages}))
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
