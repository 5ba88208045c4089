# Ray on AWS: `ray up cluster.yaml`, from the root of a checkout. See docs/deployment.md.
# Keys that look like defaults are spelled out: Ray's own bring a nightly build and an open dashboard.
cluster_name: cl-runtime  # The ClusterName of deploy/aws/iam.yaml.
auth_mode: token
max_workers: 18
idle_timeout_minutes: 2

provider:
  type: aws
  region: us-east-1
  availability_zone: us-east-1a,us-east-1b,us-east-1c
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py314-cu130
  container_name: cl-runtime
  run_options: ["--ulimit nofile=65536:65536"]

head_node_type: head
available_node_types:
  head:  # The controller, the readers and the job server.
    resources: {CPU: 0}
    labels: {cl-role: head}
    node_config: &head
      InstanceType: m6i.2xlarge
      # The current Deep Learning Base AMI, which has Docker and NVIDIA's driver and toolkit.
      ImageId: resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      IamInstanceProfile: {Name: cl-runtime-head}
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}}

  serve:
    min_workers: 2
    max_workers: 4
    resources: {CPU: 4}
    labels: &serve {cl-role: serve, ray.io/market-type: on-demand}
    node_config: &worker
      <<: *head
      InstanceType: c6i.xlarge
      IamInstanceProfile: {Name: cl-runtime-worker}

  serve-gpu:  # Launched only for a model with serving.gpus.
    min_workers: 0
    max_workers: 2
    resources: {CPU: 4, GPU: 1}
    labels: *serve
    node_config: {<<: *worker, InstanceType: g4dn.xlarge}

  # One training node type for each market, instance type and zone. `cl-node-type` repeats the name.
  # Ray tries the subnet of each zone in turn, and EC2 accepts the one that matches `Placement`.
  spot-g4dn-a: &train
    min_workers: 0
    max_workers: 4
    resources: {CPU: 4, GPU: 1}
    labels: &spot_a
      cl-role: train
      cl-node-type: spot-g4dn-a
      ray.io/market-type: spot
      ray.io/availability-zone: &a us-east-1a
    node_config: &spot_node_a
      <<: *worker
      InstanceType: g4dn.xlarge
      InstanceMarketOptions: {MarketType: spot}
      Placement: {AvailabilityZone: *a}
  spot-g4dn-b:
    <<: *train
    labels: &spot_b {<<: *spot_a, cl-node-type: spot-g4dn-b, ray.io/availability-zone: &b us-east-1b}
    node_config: &spot_node_b {<<: *spot_node_a, Placement: {AvailabilityZone: *b}}
  spot-g4dn-c:
    <<: *train
    labels: &spot_c {<<: *spot_a, cl-node-type: spot-g4dn-c, ray.io/availability-zone: &c us-east-1c}
    node_config: &spot_node_c {<<: *spot_node_a, Placement: {AvailabilityZone: *c}}

  spot-g5-a:
    <<: *train
    labels: {<<: *spot_a, cl-node-type: spot-g5-a}
    node_config: {<<: *spot_node_a, InstanceType: g5.xlarge}
  spot-g5-b:
    <<: *train
    labels: {<<: *spot_b, cl-node-type: spot-g5-b}
    node_config: {<<: *spot_node_b, InstanceType: g5.xlarge}
  spot-g5-c:
    <<: *train
    labels: {<<: *spot_c, cl-node-type: spot-g5-c}
    node_config: {<<: *spot_node_c, InstanceType: g5.xlarge}

  spot-g6-a:
    <<: *train
    labels: {<<: *spot_a, cl-node-type: spot-g6-a}
    node_config: {<<: *spot_node_a, InstanceType: g6.xlarge}
  spot-g6-b:
    <<: *train
    labels: {<<: *spot_b, cl-node-type: spot-g6-b}
    node_config: {<<: *spot_node_b, InstanceType: g6.xlarge}
  spot-g6-c:
    <<: *train
    labels: {<<: *spot_c, cl-node-type: spot-g6-c}
    node_config: {<<: *spot_node_c, InstanceType: g6.xlarge}

  # Requested only when spot capacity is not available.
  on-demand-g5-a:
    <<: *train
    labels: {<<: *spot_a, cl-node-type: on-demand-g5-a, ray.io/market-type: on-demand}
    node_config: {<<: *worker, InstanceType: g5.xlarge, Placement: {AvailabilityZone: *a}}
  on-demand-g5-b:
    <<: *train
    labels: {<<: *spot_b, cl-node-type: on-demand-g5-b, ray.io/market-type: on-demand}
    node_config: {<<: *worker, InstanceType: g5.xlarge, Placement: {AvailabilityZone: *b}}
  on-demand-g5-c:
    <<: *train
    labels: {<<: *spot_c, cl-node-type: on-demand-g5-c, ray.io/market-type: on-demand}
    node_config: {<<: *worker, InstanceType: g5.xlarge, Placement: {AvailabilityZone: *c}}

# Ray hashes every file under a mount, whatever rsync excludes, so the checkout itself is not one.
file_mounts:
  ~/cl-runtime/cl_runtime: cl_runtime
  ~/cl-runtime/pyproject.toml: pyproject.toml
  ~/cl-runtime/constraints.txt: constraints.txt
  ~/cl-runtime/README.md: README.md
rsync_exclude: [__pycache__]
setup_commands:
  # The build writes into its source directory, which Docker creates as root.
  - rm -rf /tmp/cl-runtime && cp -r ~/cl-runtime /tmp/cl-runtime
  - >-
    cd /tmp/cl-runtime && pip install --quiet uv &&
    uv pip install --system --compile-bytecode --constraints constraints.txt '.[avro,images,msk,text]'
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536;
    RAY_health_check_period_ms=500 RAY_health_check_timeout_ms=3000
    RAY_health_check_failure_threshold=3
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
  # The spot notice watcher. Without this command, nothing of cl-runtime's asks for notices.
  - >-
    nohup setsid --fork
    python -m cl_runtime.cluster.spot --metadata 169.254.169.254 --ray $RAY_HEAD_IP:6379
    </dev/null >/tmp/spot-notice.log 2>&1
