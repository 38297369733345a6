# A cluster of your own machines, over SSH. Change the five marked lines, and then run
# `ray up cluster/own-machines.yaml` from the checkout's root. docs/clusters.md has the steps.
cluster_name: orchestrator

provider:
  type: local
  head_ip: 192.0.2.10 # change
  worker_ips: [192.0.2.11] # change

auth:
  ssh_user: ubuntu # change
  # The head gets a copy, to start the workers with, so make a key for this alone.
  ssh_private_key: ~/.ssh/orchestrator # change

# Only what an install needs. Ray reads every file in a mount, whatever rsync then leaves out.
file_mounts:
  ~/orchestrator/orchestrator: ./orchestrator
  ~/orchestrator/cluster: ./cluster
  ~/orchestrator/specs: ./specs
  ~/orchestrator/pyproject.toml: ./pyproject.toml
  ~/orchestrator/constraints.txt: ./constraints.txt
  ~/orchestrator/README.md: ./README.md
  ~/orchestrator/LICENSE: ./LICENSE
  ~/.ray/auth_token: ~/.ray/auth_token
rsync_exclude: [__pycache__]

setup_commands:
  - sh ~/orchestrator/cluster/install.sh
  # Where runs are stored: a folder that every machine mounts, or an s3:// URL.
  - sh ~/orchestrator/cluster/configure.sh /mnt/shared/runs # change

head_start_ray_commands:
  - ray stop
  # Ray's second autoscaler does not start the workers of this provider. The head listens where
  # SSH reached it; left to itself, Ray takes the address that leads to the internet, or loopback.
  - RAY_enable_autoscaler_v2=0 ray start --head --node-ip-address=$(echo $SSH_CONNECTION | cut -d' ' -f3) --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  # The log monitor alone would outlive `ray down`.
  - ray start --address=$RAY_HEAD_IP:6379 --include-log-monitor=false
