# Ray on your own machines: `ray up cluster-local.yaml`, from the root of a checkout.
# Each needs SSH access, rsync, and uv or pip. See docs/deployment.md.
cluster_name: cl-runtime
auth_mode: token

provider:
  type: local
  head_ip: 192.0.2.10  # Replace these.
  worker_ips: [192.0.2.11, 192.0.2.12]

auth:
  ssh_user: ubuntu

# Ray hashes every file under a mount, whatever rsync excludes, so the checkout itself is not one.
file_mounts:
  ~/cl-runtime/cl_runtime: cl_runtime
  ~/cl-runtime/scripts: scripts
  ~/cl-runtime/.python-version: .python-version
  ~/cl-runtime/pyproject.toml: pyproject.toml
  ~/cl-runtime/constraints.txt: constraints.txt
  ~/cl-runtime/README.md: README.md
rsync_exclude: [__pycache__]
setup_commands:
  # Provides Python 3.14, and installs the versions of constraints.txt with these extras.
  - ~/cl-runtime/scripts/install.sh avro,images,msk,text
  - grep -qs cl-runtime/.venv ~/.bashrc || echo '. ~/cl-runtime/.venv/bin/activate' >> ~/.bashrc

# The head runs the controller and serves; the others train.
head_start_ray_commands:
  - ray stop
  - >-
    RAY_health_check_period_ms=500 RAY_health_check_timeout_ms=3000
    RAY_health_check_failure_threshold=3
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --labels=cl-role=head --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  # The machines may have different patch releases of Python.
  - >-
    RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL=minor
    ray start --address=$RAY_HEAD_IP:6379 --labels=cl-role=train
