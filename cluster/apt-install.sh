#!/bin/sh
# Installs the named packages, also while a new machine's own apt jobs are still running.
set -eu
# DPkg::Lock::Timeout does not cover the lock on the package lists, so this waits for that itself.
deadline=$(($(date +%s) + 600))
until sudo apt-get update -qq; do
  [ "$(date +%s)" -lt "$deadline" ] || exit 1
  sleep 5
done
sudo apt-get -o DPkg::Lock::Timeout=600 install -y -qq "$@"
