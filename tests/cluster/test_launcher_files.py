"""The launcher files, through Ray's own launcher code. AWS is moto's server on loopback."""

import re
import tomllib
from pathlib import Path

import pytest
import ray
import yaml
from ray.autoscaler._private.aws import node_provider
from ray.autoscaler._private.aws.config import bootstrap_aws
from ray.autoscaler._private.util import prepare_config, validate_config

from cl_runtime.cluster.runtime import QUICK_HEALTH_CHECKS
from cl_runtime.policies.scheduling.placement import MARKET, ROLE, ZONE
from tests.support.aws import ACCOUNT_ID, REGION

ROOT = Path(__file__).parents[2]
EC2_ARN = f"arn:aws:ec2:{REGION}:{ACCOUNT_ID}"
HEAD_ROLE, WORKER_ROLE = "cl-runtime-head", "cl-runtime-worker"
each_launcher_file = pytest.mark.parametrize("name", ["cluster.yaml", "cluster-local.yaml"])


def load_launcher_file(name):
    return prepare_config(yaml.safe_load((ROOT / name).read_text()))


@each_launcher_file
def test_file_is_valid_and_inherits_no_unsafe_default(name):
    validate_config(config := load_launcher_file(name))
    text, head = str(config), config["head_start_ray_commands"][-1]
    assert config["auth_mode"] == "token"
    assert "--dashboard-host=127.0.0.1" in head
    assert "0.0.0.0" not in text
    assert "ray-wheels" not in text
    assert all(f"{key}={value} " in head for key, value in QUICK_HEALTH_CHECKS.items())
    assert ("cl_runtime.cluster.spot" in text) == (config["provider"]["type"] == "aws")


@each_launcher_file
def test_mounts_hold_the_build_inputs_and_no_environment(name):
    config = load_launcher_file(name)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    sources = set(config["file_mounts"].values())
    assert sources >= {"cl_runtime", "pyproject.toml", "constraints.txt", project["readme"]}
    assert all((ROOT / source).exists() for source in sources)
    assert not sources & {".", ".venv", ".tools"}
    extras = re.search(r"avro[\w,]+", " ".join(config["setup_commands"]))[0].split(",")
    assert set(extras) <= project["optional-dependencies"].keys()


def test_image_has_the_pinned_ray_and_python():
    python_tag = (ROOT / ".python-version").read_text().strip().replace(".", "")
    image = load_launcher_file("cluster.yaml")["docker"]["image"]
    assert image == f"rayproject/ray:{ray.__version__}-py{python_tag}-cu130"


def test_only_training_nodes_are_spot_and_they_scale_from_zero():
    zones = {"spot": set(), "on-demand": set()}
    for name, node_type in load_launcher_file("cluster.yaml")["available_node_types"].items():
        labels, is_spot = node_type["labels"], "InstanceMarketOptions" in node_type["node_config"]
        assert is_spot == (labels.get(MARKET) == "spot")
        if labels[ROLE] == "train":
            assert (node_type["min_workers"], node_type["resources"]["GPU"]) == (0, 1)
            assert labels["cl-node-type"] == name
            zones[labels[MARKET]].add(labels[ZONE])
        else:
            assert not is_spot
    assert len(zones["spot"]) == 3
    assert zones["on-demand"] == zones["spot"]


def list_authorizations(operation, parameters, instance_tags):
    """The (action, resource, context) requests that EC2 sends to IAM for one call."""
    if operation == "DescribeInstances":
        yield "ec2:DescribeInstances", "*", {}
    elif operation == "RunInstances":
        (specification,) = parameters["TagSpecifications"]
        context = {f"aws:RequestTag/{tag['Key']}": tag["Value"] for tag in specification["Tags"]}
        yield "ec2:RunInstances", f"{EC2_ARN}:instance/*", context
        yield "ec2:CreateTags", f"{EC2_ARN}:instance/*", {"ec2:CreateAction": operation}
        yield "ec2:RunInstances", f"arn:aws:ec2:{REGION}::image/ami-1", {}
        for resource in (
            "volume/*",
            "network-interface/*",
            f"subnet/{parameters['SubnetId']}",
            f"key-pair/{parameters['KeyName']}",
            *(f"security-group/{group_id}" for group_id in parameters["SecurityGroupIds"]),
            *["spot-instances-request/*"] * ("InstanceMarketOptions" in parameters),
        ):
            yield "ec2:RunInstances", f"{EC2_ARN}:{resource}", {}
        role_arn = f"arn:aws:iam::{ACCOUNT_ID}:role/{parameters['IamInstanceProfile']['Name']}"
        yield "iam:PassRole", role_arn, {"iam:PassedToService": "ec2.amazonaws.com"}
        name = parameters["ImageId"].removeprefix("resolve:ssm:")
        yield "ssm:GetParameters", f"arn:aws:ssm:{REGION}::parameter{name}", {}
    else:
        for instance_id in parameters.get("InstanceIds") or parameters["Resources"]:
            context = {f"aws:ResourceTag/{k}": v for k, v in instance_tags[instance_id].items()}
            yield f"ec2:{operation}", f"{EC2_ARN}:instance/{instance_id}", context


def test_head_role_can_launch_tag_and_terminate_each_node_type_in_its_zone(aws, monkeypatch):
    monkeypatch.setattr(node_provider, "TAG_BATCH_DELAY", 0)
    aws.deploy_iam_stack(StoreBucket="models")
    config = bootstrap_aws(load_launcher_file("cluster.yaml"))
    provider = node_provider.AWSNodeProvider(config["provider"], config["cluster_name"])
    node_types = config["available_node_types"]
    (head,) = provider.create_node(node_types.pop("head")["node_config"], {}, 1).values()
    assert head.iam_instance_profile["Arn"].endswith(HEAD_ROLE)

    aws.calls.clear()  # The user made those calls. The head makes the rest.
    instance_tags = {}
    for name, node_type in node_types.items():
        tags = {"ray-node-type": "worker", "ray-user-node-type": name}
        (instance,) = provider.create_node(node_type["node_config"], tags, 1).values()
        instance_tags[instance.id] = {tag["Key"]: tag["Value"] for tag in instance.tags}
        zone = instance.subnet.availability_zone
        assert node_type["labels"].get(ZONE, zone) == zone
        assert instance.iam_instance_profile["Arn"].endswith(WORKER_ROLE)
    workers = provider.non_terminated_nodes({"ray-node-type": "worker"})
    assert sorted(workers) == sorted(instance_tags)
    provider.set_node_tags(workers[0], {"ray-node-status": "up-to-date"})
    provider.terminate_nodes(workers)
    assert provider.non_terminated_nodes({}) == [head.id]

    # Only the mock and the zone assertion call DescribeSubnets.
    calls = [call[1:] for call in aws.calls if call[1] != "DescribeSubnets"]
    expected = {"RunInstances", "DescribeInstances", "CreateTags", "TerminateInstances"}
    assert {operation for operation, _ in calls} == expected
    for call in calls:
        for request in list_authorizations(*call, instance_tags):
            assert aws.is_allowed(HEAD_ROLE, *request), request
            assert not aws.is_allowed(WORKER_ROLE, *request), request


def test_roles_are_limited_to_the_cluster_the_store_and_the_data(aws):
    aws.deploy_iam_stack(StoreBucket="models", StorePrefix="prod/", DataBucket="events")
    for role in HEAD_ROLE, WORKER_ROLE:
        assert aws.is_allowed(role, "s3:PutObject", "arn:aws:s3:::models/prod/m/format")
        assert aws.is_allowed(role, "s3:ListBucket", "arn:aws:s3:::models")
        assert aws.is_allowed(role, "s3:GetObject", "arn:aws:s3:::events/a.parquet")
        assert not aws.is_allowed(role, "s3:GetObject", "arn:aws:s3:::models/test/m/format")
        assert not aws.is_allowed(role, "s3:PutObject", "arn:aws:s3:::events/a.parquet")
    other_cluster = {"aws:ResourceTag/ray-cluster-name": "other"}
    for action in "ec2:RunInstances", "ec2:CreateTags", "ec2:TerminateInstances":
        assert not aws.is_allowed(HEAD_ROLE, action, f"{EC2_ARN}:instance/i-1", other_cluster)
    own_role = f"arn:aws:iam::{ACCOUNT_ID}:role/{HEAD_ROLE}"
    context = {"iam:PassedToService": "ec2.amazonaws.com"}
    assert not aws.is_allowed(HEAD_ROLE, "iam:PassRole", own_role, context)
