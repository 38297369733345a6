#!/bin/sh
# Installs this checkout on a node, with the versions that its tests passed with.
set -eu
cd "$(dirname "$0")/.."
python3 -m venv ~/.orchestrator-venv
~/.orchestrator-venv/bin/pip install --quiet --constraint constraints.txt --editable '.[cluster]'
