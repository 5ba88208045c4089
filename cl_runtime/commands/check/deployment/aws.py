"""Checks of an AWS launcher file against the account. Every call is read-only and free."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from botocore.parsers import ResponseParserError

from cl_runtime.commands.check.deployment.cluster_file import ClusterFile, NodeType
from cl_runtime.commands.check.deployment.findings import check_each_node_type
from cl_runtime.commands.check.deployment.locations import (
    list_read_locations,
    list_written_locations,
)
from cl_runtime.commands.check.deployment.software import (
    CUDA_MAJOR_VERSION,
    MIN_DRIVER_VERSION,
)
from cl_runtime.commands.check.services import CheckMessage
from cl_runtime.config.model import ModelConfig
from cl_runtime.data import s3
from cl_runtime.errors import UnavailableError
from cl_runtime.policies.scheduling.placement import MARKET, ZONE

_SSM_PREFIX = "resolve:ssm:"
_AMI_FIX = (
    f"set `ImageId: {_SSM_PREFIX}/aws/service/deeplearning/ami/x86_64/"
    "base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id`"
)
_CURRENT_AMI_NAME = re.compile(r"Deep Learning .*Nvidia Driver.*(Ubuntu 2[2-9]|Linux 2023)", re.I)
_OBSOLETE_AMI_NAME = re.compile(r"Deep Learning .*(Ubuntu (1\d|20)\.|Amazon Linux 2\))")
_PROFILE_FIX = "deploy deploy/aws/iam.yaml, and set `IamInstanceProfile: {{Name: {}-{}}}`"
_GPU_QUOTA_CODES = {
    ("g", True): "L-3819A6DF",
    ("g", False): "L-DB2E81BA",
    ("p", True): "L-7212CCBC",
    ("p", False): "L-417A185B",
}
"""EC2's vCPU quotas, by the first letter of the instance type and by whether it is spot."""


class Permission(NamedTuple):
    """Actions that a role needs on one resource, with the condition keys of such a request."""

    actions: tuple[str, ...]
    resource: str
    context: tuple[tuple[str, str], ...] = ()


class _LookupDenied(Exception):
    """A lookup that the caller's own credentials do not permit."""


def check_node_configs(cluster: ClusterFile) -> Iterator[CheckMessage]:
    """The faults that the file shows without a call to AWS."""
    return check_each_node_type(cluster.node_types, lambda t: _check_node_config(t, cluster))


def _check_node_config(node_type: NodeType, cluster: ClusterFile) -> Iterator[CheckMessage]:
    node_config, name = node_type.node_config, cluster.document["cluster_name"]
    if "LaunchTemplate" in node_config:
        yield "warning", "the launch template was not checked: repeat its settings in node_config"
        return
    if not _get_image_id(node_type):
        yield (
            "error",
            "Ray's default AMI is Ubuntu 18.04, whose driver is too old for "
            f"CUDA {CUDA_MAJOR_VERSION}: {_AMI_FIX}",
        )
    if not _get_profile_name(node_type):
        if not node_type.is_head:
            fix = _PROFILE_FIX.format(name, "worker")
            yield "error", f"nodes without an instance profile cannot use the store: {fix}"
        elif len(cluster.node_types) > 1:
            fix = _PROFILE_FIX.format(name, "head")
            yield "error", f"Ray's default role lacks iam:PassRole, so no worker launches: {fix}"
    if _requests_spot(node_type) != node_type.is_spot:
        market = "spot" if _requests_spot(node_type) else "on-demand"
        yield (
            "error",
            f"InstanceMarketOptions makes the nodes {market}: set the label {MARKET} to it",
        )
    zone, zones = node_type.labels.get(ZONE), _list_configured_zones(node_type, cluster)
    region = cluster.document["provider"].get("region", "")
    if any(not name.startswith(region) for name in zones):
        yield "error", f"a zone is outside {region}: change every zone along with provider.region"
    elif not zones and (placement := _get_placement_zone(node_type)):
        yield "error", f"Ray tries no subnet in {placement}: add it to provider.availability_zone"
    elif zone and zones != [zone] and not _list_subnet_ids(node_type):
        yield (
            "error",
            f"the label {ZONE} is {zone}, and nodes can launch in {', '.join(zones) or 'any zone'}"
            f": set `Placement: {{AvailabilityZone: {zone}}}`",
        )


def check_account(config: ModelConfig, cluster: ClusterFile) -> Iterator[CheckMessage]:
    """Also fills in the node types' resources, as `ray up` does."""
    with _translate_errors():
        account = AwsAccount(cluster)
    yield from account.check_launch(config)


class AwsAccount:
    """The account and region that `ray up` would use for a cluster file."""

    def __init__(self, cluster: ClusterFile) -> None:
        self._cluster, provider = cluster, cluster.document["provider"]
        self._region = provider["region"]
        session = boto3.Session(region_name=self._region, **provider.get("aws_credentials", {}))
        settings = Config(connect_timeout=5, retries={"mode": "standard", "total_max_attempts": 2})
        self._get_client = cache(lambda service: session.client(service, config=settings))
        self._replies: dict[str, Any] = {}
        identity = self._get_client("sts").get_caller_identity()
        self._partition, self._account_id = identity["Arn"].split(":")[1], identity["Account"]

    def check_launch(self, config: ModelConfig) -> Iterator[CheckMessage]:
        yield "ok", f"the credentials are for the account {self._account_id}, in {self._region}"
        for check in (
            self._check_instance_type,
            self._check_zones,
            self._check_gpu_quota,
            self._check_ami,
            lambda node_type: self._check_profile(node_type, config),
        ):
            try:
                yield from check_each_node_type(self._cluster.node_types, check)
            except _LookupDenied as denied:
                yield "warning", f"a check was skipped: allow these credentials {denied}"

    def _call(self, service: str, operation: str, **parameters: Any) -> Any:
        """The cached reply, or None if the named resource does not exist."""
        if (key := repr((service, operation, parameters))) not in self._replies:
            with _translate_errors():
                try:
                    reply = getattr(self._get_client(service), operation)(**parameters)
                except ClientError as error:
                    code = error.response["Error"]["Code"]
                    if re.match("AccessDenied|Unauthorized", code):
                        action = f"{service.replace('-', '')}:{error.operation_name}"
                        raise _LookupDenied(action) from None
                    if not re.search("NotFound|NoSuch|Malformed|InvalidInstanceType", code):
                        raise
                    reply = None
            self._replies[key] = reply
        return self._replies[key]

    def _describe_instance_type(self, node_type: NodeType) -> dict[str, Any] | None:
        names = [node_type.node_config.get("InstanceType")]
        reply = names[0] and self._call("ec2", "describe_instance_types", InstanceTypes=names)
        return reply["InstanceTypes"][0] if reply and reply["InstanceTypes"] else None

    def _check_instance_type(self, node_type: NodeType) -> Iterator[CheckMessage]:
        name = node_type.node_config.get("InstanceType")
        if not (description := self._describe_instance_type(node_type)):
            yield "error", f"{self._region} has no instance type {name}: correct InstanceType"
            return
        gpu_count = sum(gpu["Count"] for gpu in description.get("GpuInfo", {}).get("Gpus", []))
        if node_type.gpu_count > gpu_count:
            yield "error", f"{name} has {gpu_count} GPUs: correct `resources` or InstanceType"
        declared = self._cluster.document["available_node_types"][node_type.name].get("resources")
        detected = {"CPU": description["VCpuInfo"]["DefaultVCpus"], "GPU": gpu_count}
        node_type.resources = detected | (declared or {})

    def _check_zones(self, node_type: NodeType) -> Iterator[CheckMessage]:
        zones, label = _list_configured_zones(node_type, self._cluster), node_type.labels.get(ZONE)
        if subnet_ids := _list_subnet_ids(node_type):
            if not (reply := self._call("ec2", "describe_subnets", SubnetIds=subnet_ids)):
                yield "error", f"{self._region} lacks one of {', '.join(subnet_ids)}: correct them"
                return
            zones = sorted({subnet["AvailabilityZone"] for subnet in reply["Subnets"]})
            if label and zones != [label]:
                yield "error", f"the subnets are in {', '.join(zones)}: use only one in {label}"
        elif any(not zone.startswith(self._region) for zone in zones):
            return  # `check_node_configs` has reported it.
        elif zones:
            is_private = self._cluster.document["provider"].get("use_internal_ips")
            subnets = self._call("ec2", "describe_subnets")["Subnets"]
            usable = [subnet for subnet in subnets if is_private or subnet["MapPublicIpOnLaunch"]]
            if not {subnet["AvailabilityZone"] for subnet in usable} & set(zones):
                fix = "create one that assigns public addresses, or choose another zone"
                yield "error", f"{', '.join(zones)} has no subnet that Ray can use: {fix}"
        if not zones or not (description := self._describe_instance_type(node_type)):
            return
        name = description["InstanceType"]
        offerings = self._call(
            "ec2",
            "describe_instance_type_offerings",
            LocationType="availability-zone",
            Filters=[{"Name": "instance-type", "Values": [name]}],
        )["InstanceTypeOfferings"]
        offered = sorted(offering["Location"] for offering in offerings)
        if not set(zones) & set(offered):
            fix = f"use another instance type{', or one of ' * bool(offered)}{', '.join(offered)}"
            yield "error", f"{name} is not offered in {', '.join(zones)}: {fix}"

    def _check_gpu_quota(self, node_type: NodeType) -> Iterator[CheckMessage]:
        if not (description := self._describe_instance_type(node_type)):
            return
        is_spot, family = _requests_spot(node_type), description["InstanceType"][0]
        if not (code := _GPU_QUOTA_CODES.get((family, is_spot))):
            return
        reply = self._call("service-quotas", "get_service_quota", ServiceCode="ec2", QuotaCode=code)
        if reply and (limit := reply["Quota"]["Value"]) < description["VCpuInfo"]["DefaultVCpus"]:
            yield (
                "error",
                f"the quota for {'spot' if is_spot else 'on-demand'} {family.upper()} instances is "
                f"{limit:g} vCPUs, less than one node: request more for {code} in Service Quotas",
            )

    def _check_ami(self, node_type: NodeType) -> Iterator[CheckMessage]:
        if not (image_id := _get_image_id(node_type)):
            return
        if image_id.startswith(_SSM_PREFIX):
            name = image_id.removeprefix(_SSM_PREFIX)
            if not (reply := self._call("ssm", "get_parameter", Name=name)):
                fix = "set ImageId to the id of a Deep Learning Base AMI of that region"
                yield "error", f"{self._region} has no SSM parameter {name}: {fix}"
                return
            image_id = reply["Parameter"]["Value"]
        reply = self._call("ec2", "describe_images", ImageIds=[image_id])
        if not reply or not reply["Images"]:
            yield "error", f"{self._region} has no AMI {image_id}: {_AMI_FIX}"
            return
        name, driver = (
            reply["Images"][0].get("Name", image_id),
            f"NVIDIA driver {MIN_DRIVER_VERSION}",
        )
        if not node_type.gpu_count or _CURRENT_AMI_NAME.match(name):
            yield "ok", f"the AMI is {name}"
        elif _OBSOLETE_AMI_NAME.match(name):
            yield "error", f"the AMI {name} predates {driver}, which PyTorch needs: {_AMI_FIX}"
        else:
            yield "warning", f"the AMI {name} must have {driver} or later. If not, {_AMI_FIX}"

    def _find_role_arn(self, node_type: NodeType) -> str | None:
        name = _get_profile_name(node_type)
        reply = name and self._call("iam", "get_instance_profile", InstanceProfileName=name)
        roles = reply["InstanceProfile"]["Roles"] if reply else []
        return roles[0]["Arn"] if roles else None

    def _check_profile(self, node_type: NodeType, config: ModelConfig) -> Iterator[CheckMessage]:
        if not (name := _get_profile_name(node_type)):
            return
        if not (role_arn := self._find_role_arn(node_type)):
            kind = "head" if node_type.is_head else "worker"
            fix = _PROFILE_FIX.format(self._cluster.document["cluster_name"], kind)
            yield "error", f"the instance profile {name} does not exist or has no role: {fix}"
            return
        required = list(self._list_s3_permissions(config))
        if node_type.is_head:
            required += self._list_autoscaler_permissions()
        denied = self._simulate_permissions(role_arn, required)
        for resource, actions in denied.items():
            fix = "deploy deploy/aws/iam.yaml"
            if ":s3:::" in resource:
                fix += " with this bucket as StoreBucket or DataBucket"
            yield (
                "error",
                f"{name} is denied {', '.join(actions)} on {resource}: allow it, or {fix}",
            )
        if not denied:
            yield "ok", f"the instance profile {name} has the permissions that it needs"

    def _simulate_permissions(
        self, role_arn: str, permissions: Iterable[Permission]
    ) -> dict[str, list[str]]:
        """The actions that IAM's policy simulator denies, by resource."""
        denied = defaultdict(list)
        for actions, resource, context in dict.fromkeys(permissions):
            reply = self._call(
                "iam",
                "simulate_principal_policy",
                PolicySourceArn=role_arn,
                ActionNames=actions,
                ResourceArns=[resource],
                ContextEntries=[
                    {"ContextKeyName": key, "ContextKeyValues": [value], "ContextKeyType": "string"}
                    for key, value in (*context, ("aws:RequestedRegion", self._region))
                ],
            )
            for result in reply["EvaluationResults"]:
                if result["EvalDecision"] != "allowed":
                    denied[resource].append(result["EvalActionName"])
        return denied

    def _list_s3_permissions(self, config: ModelConfig) -> Iterator[Permission]:
        for locations, actions in (
            (list_written_locations(config), ("s3:GetObject", "s3:PutObject", "s3:DeleteObject")),
            (list_read_locations(config), ("s3:GetObject",)),
        ):
            for setting, url in locations.items():
                if url.startswith("s3://"):
                    bucket, key = s3.split_url(url.rstrip("/"))
                    if setting == "store":
                        key = f"{key}/{config.name}".lstrip("/")
                    key = key if re.search(r"[.*][^/]*$", key) else f"{key}/*".lstrip("/")
                    bucket_arn = f"arn:{self._partition}:s3:::{bucket}"
                    yield Permission(actions, f"{bucket_arn}/{key}")
                    yield Permission(("s3:ListBucket",), bucket_arn, (("s3:prefix", key),))

    def _list_autoscaler_permissions(self) -> Iterator[Permission]:
        if not (workers := [t for t in self._cluster.node_types if not t.is_head]):
            return
        name = self._cluster.document["cluster_name"]
        instances = f"arn:{self._partition}:ec2:{self._region}:{self._account_id}:instance/*"
        actions: tuple[str, ...] = ("ec2:CreateTags", "ec2:TerminateInstances")
        if self._cluster.document["provider"].get("cache_stopped_nodes", True):
            actions += ("ec2:StartInstances", "ec2:StopInstances")
        tag_keys = ("aws:ResourceTag/ray-cluster-name", "ec2:ResourceTag/ray-cluster-name")
        yield Permission(("ec2:DescribeInstances",), "*")
        yield Permission(actions, instances, tuple((key, name) for key in tag_keys))
        yield Permission(
            ("ec2:RunInstances",), instances, (("aws:RequestTag/ray-cluster-name", name),)
        )
        for worker in workers:
            if role_arn := self._find_role_arn(worker):
                service = ("iam:PassedToService", "ec2.amazonaws.com")
                yield Permission(("iam:PassRole",), role_arn, (service,))
            if (image_id := _get_image_id(worker)).startswith(_SSM_PREFIX):
                path = image_id.removeprefix(_SSM_PREFIX).lstrip("/")
                owner = "" if path.startswith("aws/") else self._account_id
                arn = f"arn:{self._partition}:ssm:{self._region}:{owner}:parameter/{path}"
                yield Permission(("ssm:GetParameters",), arn)


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except (BotoCoreError, ClientError) as error:
        fix = "set AWS_PROFILE, or other credentials that `ray up` can use"
        raise UnavailableError(f"the account was not checked: {error}: {fix}") from None
    except ResponseParserError:
        message = "AWS sent an unreadable response: check the endpoint and any proxy, and retry"
        raise UnavailableError(f"the account was not checked: {message}") from None


def _get_image_id(node_type: NodeType) -> str:
    """Empty where Ray would use its default."""
    image_id = str(node_type.node_config.get("ImageId", ""))
    return "" if image_id.lower() == "latest_dlami" else image_id


def _get_profile_name(node_type: NodeType) -> str:
    profile = node_type.node_config.get("IamInstanceProfile", {})
    return str(profile.get("Name") or profile.get("Arn", "").rpartition("/")[2])


def _requests_spot(node_type: NodeType) -> bool:
    return bool(node_type.node_config.get("InstanceMarketOptions", {}).get("MarketType") == "spot")


def _list_subnet_ids(node_type: NodeType) -> list[str]:
    interfaces = node_type.node_config.get("NetworkInterfaces", [])
    return node_type.node_config.get("SubnetIds") or [item["SubnetId"] for item in interfaces]


def _get_placement_zone(node_type: NodeType) -> str:
    return str(node_type.node_config.get("Placement", {}).get("AvailabilityZone", ""))


def _list_configured_zones(node_type: NodeType, cluster: ClusterFile) -> list[str]:
    """The zones that both provider.availability_zone and `Placement` allow, if either is set."""
    zones = re.findall(r"[\w-]+", cluster.document["provider"].get("availability_zone") or "")
    if placement := _get_placement_zone(node_type):
        return [placement] if placement in zones or not zones else []
    return zones
