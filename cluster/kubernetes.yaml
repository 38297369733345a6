# A cluster on Kubernetes, for KubeRay 1.5.1 or later: a small head, and GPU workers that come and
# go with the work. docs/existing-clusters.md has the steps.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: orchestrator-runs
spec:
  # Every pod mounts it. If the default storage class cannot do that, name one that can.
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 200Gi
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: orchestrator
spec:
  rayVersion: 2.61.0
  # KubeRay makes a token, and keeps it in a secret that has the cluster's name.
  authOptions:
    mode: token
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 300

  headGroupSpec:
    rayStartParams:
      num-cpus: "0" # No training lands here.
    template:
      spec:
        securityContext: &security
          fsGroup: 100 # The image's user is in this group, and so can write to the volume.
        containers:
          - name: ray-head
            image: &image rayproject/ray:2.61.0-py312
            # KubeRay runs this before it starts Ray. An image that has PyTorch does not need it.
            command: &install [pip, install, --no-cache-dir, torch==2.14.1, torchvision==0.29.1]
            env: &environment
              - {name: ORCHESTRATOR_STORAGE, value: /mnt/runs}
              - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
            resources:
              requests: {cpu: 4, memory: 16Gi}
              limits: {cpu: 4, memory: 16Gi}
            volumeMounts: &mounts
              - {name: runs, mountPath: /mnt/runs}
        volumes: &volumes
          - name: runs
            persistentVolumeClaim: {claimName: orchestrator-runs}

  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          securityContext: *security
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray-worker
              image: *image
              command: *install
              env: *environment
              # Give a pod all the GPUs of one of your nodes, so that they can talk directly.
              resources:
                requests: {cpu: 6, memory: 24Gi, nvidia.com/gpu: 1}
                limits: {cpu: 6, memory: 24Gi, nvidia.com/gpu: 1}
              volumeMounts: *mounts
          volumes: *volumes
