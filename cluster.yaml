# A cluster on AWS: a small head, and GPU workers that come and go with the work.
# docs/clusters.md has the steps. Run `ray up cluster.yaml` from this folder.
cluster_name: orchestrator
max_workers: 4
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  # Terminate idle workers. Stopped ones would go on paying for their disks.
  cache_stopped_nodes: false
  # Ray makes a security group that opens SSH, and nothing else, to the outside.

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    # No training lands here, and the workers read large folders of photos from S3 themselves.
    # The head downloads other data, such as archives, which must fit on this type's 474 GB of NVMe.
    resources: {CPU: 0}
    node_config:
      InstanceType: m6id.2xlarge
      # AWS's latest Deep Learning Base AMI for the region: Ubuntu, NVIDIA's driver, the AWS CLI.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      IamInstanceProfile: {Name: orchestrator-head}
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 48, GPU: 4}
    node_config:
      InstanceType: g6.12xlarge
      # For spot instances, remove the # from the next line.
      # InstanceMarketOptions: {MarketType: spot}
      ImageId: *image
      IamInstanceProfile: {Name: orchestrator-worker}
      BlockDeviceMappings: *disk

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
  - sh ~/orchestrator/cluster/apt-install.sh python3-venv
  - sh ~/orchestrator/cluster/install.sh
  - sh ~/orchestrator/cluster/configure.sh "s3://orchestrator-$(aws sts get-caller-identity --query Account --output text)/runs"
  # The AMI joins the instance's NVMe disks and mounts them here.
  - sh ~/orchestrator/cluster/move-cache.sh /opt/dlami/nvme
head_setup_commands: []

head_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
