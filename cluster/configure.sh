#!/bin/sh
# Sets up the shells that `ray up` and users open on a node. Its argument is the run storage.
set -eu
chmod 600 ~/.ray/auth_token
# A link to a place that only the user's machine has would crash the head's autoscaler, which reads
# every mounted file before it starts a worker.
cd "$(dirname "$0")/.." && find orchestrator cluster specs -xtype l -delete
cat > ~/.orchestrator-env <<END
export PATH="\$HOME/.orchestrator-venv/bin:\$PATH"
export RAY_AUTH_MODE=token
export RAY_USAGE_STATS_ENABLED=0
# A node that falls silent is given up after about 20 seconds, and not after a minute.
export RAY_health_check_period_ms=1000 RAY_health_check_timeout_ms=4000 RAY_health_check_failure_threshold=4
# On one's own machines `ray down` stops only the head; the workers leave once they have missed it.
export RAY_gcs_rpc_server_reconnect_timeout_s=20
export ORCHESTRATOR_STORAGE='$1'
# A plain submit on the head goes to the cluster, and not to the head's own cores.
export ORCHESTRATOR_ADDRESS=auto
END
grep -qs orchestrator-env ~/.bashrc || echo '. ~/.orchestrator-env' >> ~/.bashrc
