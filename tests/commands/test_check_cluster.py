"""`check --cluster`, on the shipped files and edits of them. AWS is moto's server on loopback."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import cl_runtime as cl
from cl_runtime.commands.check.deployment.steps import list_cluster_steps
from cl_runtime.config.load import load_config
from tests.support.servers import find_free_port
from tests.support.streams import make_table

ROOT = Path(__file__).parents[2]
MODEL = {
    "name": "m",
    "store": "s3://models/prod",
    "mlflow": False,
    "data": {"history": "s3://events/rows.csv"},
    "label": {"column": "y"},
    "features": {"numeric": ["a", "b"]},
}
TEXT_MODEL = {"features": {"text": ["review"]}, "model": {"encoder": {"name": "encoder"}}}
IMAGE = "rayproject/ray:2.61.0-py314-cu130"
KUBERAY = "deploy/kubernetes/rayjob.yaml"


@pytest.fixture
def account(aws):
    aws.deploy_iam_stack(StoreBucket="models", StorePrefix="prod/", DataBucket="events")
    return aws


@pytest.fixture
def check_file(tmp_path, monkeypatch):
    """Check a shipped file after text replacements, and return its problems as lines."""
    monkeypatch.chdir(ROOT)

    def check_edited_file(name, replacements=(), **settings):
        text = (ROOT / name).read_text().replace("registry.example.com", "registry.internal")
        for old, new in dict(replacements).items():
            assert old in text
            text = text.replace(old, new)
        (path := tmp_path / "cluster.yaml").write_text(text)
        steps = list_cluster_steps(load_config(MODEL | settings), path)
        notes = (note for _, step in steps for note in step)
        return "\n".join(f"{level}: {message}" for level, message in notes if level != "ok")

    return check_edited_file


def upload_history(aws):
    client = aws.make_client("s3")
    for bucket in "models", "events":
        client.create_bucket(Bucket=bucket)
    client.put_object(Bucket="events", Key="rows.csv", Body=make_table(500).to_pandas().to_csv())


def test_shipped_aws_file_passes_and_changes_nothing_in_the_account(account):
    upload_history(account)
    account.calls.clear()
    report = cl.check(MODEL | {"workers": {"count": 4, "device": "cuda"}}, ROOT / "cluster.yaml")
    assert [finding for finding in report.findings if finding.level != "ok"] == []
    assert {"store", "cluster", "aws", "image", "workers"} <= {f.subject for f in report.findings}
    operations = {operation for service, operation, _ in account.calls if service != "s3"}
    assert "SimulatePrincipalPolicy" in operations
    assert all(name.startswith(("Describe", "Get", "Simulate")) for name in operations)


def test_released_aws_file_yields_its_faults(aws, check_file):
    problems = check_file(
        "tests/fixtures/cluster-0.1.0.yaml", **TEXT_MODEL, serving={"gpus": 0.5}
    ).splitlines()
    for level, expected in (
        ("error", "head: Ray's default role lacks iam:PassRole"),
        ("error", "Ray's default AMI is Ubuntu 18.04"),
        ("error", f"Python 3.11, and the job needs Ray 2.61.0 and Python 3.14: use {IMAGE}"),
        ("error", "model.encoder needs the text extra"),
        ("error", "no serving node fits serving.cpus 0 and serving.gpus 0.5"),
        ("warning", "add `-c constraints.txt`"),
        ("warning", "Ray hashes every file under `.`"),
        ("warning", "is not for CUDA 13"),
        ("warning", "add the labels cl-node-type"),
    ):
        assert any(line.startswith(level) and expected in line for line in problems), expected


def test_missing_profiles_and_permissions_are_named(aws, check_file):
    problems = check_file("cluster.yaml")
    assert "cl-runtime-head does not exist or has no role: deploy deploy/aws/iam.yaml" in problems
    aws.deploy_iam_stack(StoreBucket="models", StorePrefix="test/")
    iam = aws.make_client("iam")
    iam.create_role(RoleName="own", AssumeRolePolicyDocument="{}")
    iam.create_instance_profile(InstanceProfileName="own")
    iam.add_role_to_instance_profile(InstanceProfileName="own", RoleName="own")
    problems = check_file(
        "cluster.yaml",
        {"Name: cl-runtime-worker": "Name: own", "cluster_name: cl-runtime": "cluster_name: other"},
    )
    for expected in (
        "cl-runtime-head is denied iam:PassRole on arn:aws:iam::123456789012:role/own",
        "denied ec2:CreateTags, ec2:TerminateInstances, ec2:RunInstances on",
        "is denied s3:GetObject, s3:PutObject, s3:DeleteObject on arn:aws:s3:::models/prod/m/*",
        "own is denied s3:GetObject on arn:aws:s3:::events/rows.csv",
    ):
        assert expected in problems


def test_ami_instance_type_zone_and_quota_faults_are_named(account, check_file):
    account.vcpu_quotas["L-3819A6DF"] = 0
    old_ami = account.register_image("Deep Learning AMI (Ubuntu 18.04) Version 71.0")
    problems = check_file(
        "cluster.yaml",
        {
            "ImageId: resolve:ssm:": f"ImageId: {old_ami} # ",
            "g6.xlarge": "g66.xlarge",
            "InstanceType: g5.xlarge, Placement": "InstanceType: m5.xlarge, Placement",
            ", Placement: {AvailabilityZone: *b}": ", Placement: {}",
            "us-east-1c": "us-east-1z",
        },
    )
    for expected in (
        "predates NVIDIA driver 580",
        "us-east-1 has no instance type g66.xlarge",
        "m5.xlarge has 0 GPUs",
        "is us-east-1b, and nodes can launch in us-east-1a, us-east-1b, us-east-1z",
        "us-east-1z has no subnet",
        "g5.xlarge is not offered in us-east-1z",
        "the quota for spot G instances is 0 vCPUs",
    ):
        assert expected in problems
    problems = check_file(
        "cluster.yaml",
        {
            "24.04/latest": "42.04/latest",
            ",us-east-1c": "",
            "MarketType: spot": "MarketType: other",
            "InstanceType: c6i.xlarge": "SubnetIds: [subnet-0]\n      InstanceType: c6i.xlarge",
        },
    )
    for expected in (
        "has no SSM parameter",
        "Ray tries no subnet in us-east-1c",
        "InstanceMarketOptions makes the nodes on-demand",
        "us-east-1 lacks one of subnet-0",
    ):
        assert expected in problems


def test_a_denied_lookup_skips_only_its_own_check(account, check_file):
    account.denied_operations.add("SimulatePrincipalPolicy")
    expected = "warning: a check was skipped: allow these credentials iam:SimulatePrincipalPolicy"
    assert check_file("cluster.yaml") == expected


def test_an_unreachable_account_does_not_stop_other_checks(aws, monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{find_free_port()}")
    upload_history(aws)
    report = cl.check(MODEL | {"workers": {"count": 99}}, ROOT / "cluster.yaml")
    errors = {f.subject: f.message for f in report.findings if f.level == "error"}
    assert errors.keys() == {"aws", "workers"}
    assert errors["aws"].startswith("the account was not checked")
    assert "needs 99 workers, and 16 fit: raise max_workers" in errors["workers"]


def test_zones_of_another_region_are_named(account, check_file):
    problems = check_file("cluster.yaml", {"region: us-east-1": "region: eu-west-1"})
    assert "a zone is outside eu-west-1" in problems
    assert "is not offered" not in problems


def test_shipped_kuberay_manifest_passes(check_file):
    settings = {"workers": {"count": 8, "device": "cuda"}}
    assert check_file(KUBERAY, **settings) == ""


@pytest.mark.parametrize(
    ("replacements", "expected"),
    [
        ({"registry.internal": "registry.example.com"}, "is a placeholder"),
        ({":2.61.0-py314-cu130": ":latest"}, "gives no Ray and Python versions"),
        ({"2.61.0-py314": "2.52.0-py314"}, "has Ray 2.52.0 and Python 3.14"),
        ({"registry.internal/cl-runtime": "rayproject/ray"}, "nothing installs cl-runtime"),
        ({"version: v2": "version: v1"}, "autoscaler v1 ignores node labels"),
        ({"Autoscaling: true": "Autoscaling: false"}, "no training pod would start"),
        ({"Seconds: 120": "Seconds: 20"}, "a preempted pod has 20 s"),
        ({"backoffLimit: 1000": ""}, "would not restart"),
        ({"mode: token": "mode: disabled"}, "any pod can run code"),
        ({"envFrom": "ignored"}, "--host needs a bearer token"),
        ({" --host 0.0.0.0": ""}, "no Service could reach serving"),
        ({"kubernetes.io/zone: us-east-1b": "kubernetes.io/zone: x"}, "outside us-east-1b"),
        ({"cl-node-type: spot-b": "cl-node-type: spot-a"}, "spot-b: the label cl-node-type is"),
        ({"cl-role: train": "cl-role: training"}, "no node can train"),
        ({"groupName: spot-b": "groupName: spot-a"}, "a groupName of its own"),
        ({"minReplicas: 2": "minReplicas: 5"}, "minReplicas exceeds maxReplicas"),
        ({"capacity-type: spot": "capacity-type: on-demand"}, "market-type to on-demand"),
        ({"run /etc/cl-runtime": "run /etc/other"}, "mounts no volume at /etc/other/model.yaml"),
        ({"limits:": "limits:\n#"}, "resources.limits of the head group is empty"),
        ({"headGroupSpec": "headGroup"}, "add the missing key 'headGroupSpec'"),
        ({"kind: RayJob": "kind: Job"}, "neither a launcher file"),
        ({"kind: RayJob": "kind: ["}, "is not valid YAML"),
    ],
)
def test_kuberay_manifest_faults_are_named(check_file, replacements, expected):
    assert expected in check_file(KUBERAY, replacements)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"workers": {"count": 9}}, "a group stays in one zone, where 8 workers fit"),
        ({"workers": {"count": 9, "standby": True}}, "needs 18 workers, and 16 fit"),
        ({"workers": {"count": 49, "device": "cpu"}}, "needs 49 workers, and 48 fit"),
        ({"serving": {"cpus": 4}}, "no serving node fits"),
        (TEXT_MODEL | {"serving": {"gpus": 0.4, "replicas": 5}}, "error: 4 replicas with"),
        (TEXT_MODEL | {"serving": {"gpus": 1, "max_replicas": 3}}, "warning: 2 replicas with"),
        (TEXT_MODEL, "must have the extras [text]"),
        ({"store": "/mnt/store"}, "error: store is the directory /mnt/store"),
        ({"data": {"stream": "/data/new"}}, "data.stream is /data/new"),
        ({"data": {"stream": "kafka://localhost:9092/t"}}, "error: data.stream is at localhost"),
        ({"mlflow": "http://ann:secret@127.0.0.1:5000"}, "error: mlflow is at 127.0.0.1,"),
    ],
)
def test_config_that_does_not_fit_the_cluster_is_named(check_file, settings, expected):
    assert expected in check_file(KUBERAY, **settings)


def test_training_without_gpus_or_on_demand_nodes_is_named(check_file):
    replacements = {', nvidia.com/gpu: "1"': "", "market-type: on-demand": "market-type: spot"}
    problems = check_file(KUBERAY, replacements, workers={"device": "cuda", "market": "on-demand"})
    assert "no training node has a GPU" in problems
    assert "all training nodes are spot" in problems


def test_a_store_on_a_volume_of_every_pod_passes(check_file, tmp_path):
    job = yaml.safe_load((ROOT / KUBERAY).read_text())
    spec = job["spec"]["rayClusterSpec"]
    for group in spec["headGroupSpec"], *spec["workerGroupSpecs"]:
        pod = group["template"]["spec"]
        pod["volumes"] = [{"name": "store", "persistentVolumeClaim": {"claimName": "store"}}]
        pod["containers"][0]["volumeMounts"] = [{"name": "store", "mountPath": "/mnt"}]
    (path := tmp_path / "raycluster.yaml").write_text(
        yaml.safe_dump_all([{"kind": "Service"}, {"kind": "RayCluster", "spec": spec}])
    )
    assert check_file(path, store="/mnt/store") == ""


@pytest.mark.parametrize(
    ("replacements", "expected"),
    [
        ({}, "replace the example addresses"),
        ({"auth_mode: token": "auth_mode: none"}, "correct auth_mode: 'none' is not one of"),
        ({"rsync_exclude": "rsync_excludes"}, "'rsync_excludes' was unexpected"),
        ({"  head_ip:": "  head:"}, "supply a `head_ip`"),
        ({": scripts": ": absent"}, "file_mounts: absent does not exist"),
        ({"--autoscaling-config": "--other"}, "the head would launch no worker"),
        ({"images,msk,text": "images"}, "install 'PATH[avro,images,text]'"),
        ({"~/cl-runtime/scripts/install.sh": "pip install cl-runtime #"}, "is another project"),
        ({"~/cl-runtime/scripts/install.sh": "python3.11 -m pip install . #"}, "uses Python 3.11"),
        ({"~/cl-runtime/scripts/install.sh": "pip install ray==2.9.0 #"}, "installs Ray 2.9.0"),
    ],
)
def test_launcher_file_faults_are_named(check_file, replacements, expected):
    assert expected in check_file("cluster-local.yaml", replacements, **TEXT_MODEL)


def test_the_command_prints_only_its_report(tmp_path):
    """Ray prints warnings while it reads the file."""
    make_table(500).to_pandas().to_csv(tmp_path / "rows.csv", index=False)
    model = MODEL | {"store": "store", "data": {"history": "rows.csv"}}
    (config_path := tmp_path / "m.yaml").write_text(json.dumps(model))
    text = (ROOT / "cluster-local.yaml").read_text()
    (path := tmp_path / "c.yaml").write_text(f"{text}docker: {{image: i, container_name: c}}")
    command = [
        sys.executable,
        "-m",
        "cl_runtime",
        "check",
        config_path,
        "--cluster",
        path,
        "--json",
    ]
    result = subprocess.run(command, capture_output=True, cwd=ROOT, text=True)
    assert (result.returncode, result.stderr) == (1, "")
    assert "cluster" in {finding["subject"] for finding in json.loads(result.stdout)["findings"]}
