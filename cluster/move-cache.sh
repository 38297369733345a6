#!/bin/sh
# Puts the node's cache on the disk that is mounted at its argument. Run it after configure.sh.
set -eu
if ! mountpoint -q "$1"; then
  echo "No disk is mounted at $1, so the cache stays in the home folder."
  exit 0
fi
sudo install -d -o "$(id -u)" -g "$(id -g)" "$1/orchestrator"
echo "export ORCHESTRATOR_CACHE='$1/orchestrator'" >> ~/.orchestrator-env
