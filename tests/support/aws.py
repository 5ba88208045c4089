"""moto's server on loopback, with the behaviour of EC2, SSM and IAM that moto lacks."""

import copy
import json
from fnmatch import fnmatchcase
from pathlib import Path
from types import SimpleNamespace

import boto3
import botocore.handlers
import pytest

from tests.support.servers import find_free_port, get_s3_environment

ROOT = Path(__file__).parents[2]
ACCOUNT_ID, REGION = "123456789012", "us-east-1"
AMI_PARAMETER = (
    "/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id"
)
AMI_NAME = "Deep Learning Base OSS Nvidia Driver GPU AMI (Ubuntu 24.04) 20261002"


class AwsMock:
    """Records each call as (service, operation, parameters) in `calls`."""

    def __init__(self):
        self.calls = []
        self.public_parameters = {}
        self.vcpu_quotas = {}
        self.denied_operations = set()

    def make_client(self, service):
        return boto3.client(service, REGION)

    def register_image(self, name):
        reply = self.make_client("ec2").register_image(Name=name, RootDeviceName="/dev/sda1")
        return reply["ImageId"]

    def deploy_iam_stack(self, **parameters):
        self.make_client("cloudformation").create_stack(
            StackName="cl-runtime",
            TemplateBody=(ROOT / "deploy/aws/iam.yaml").read_text(),
            Parameters=[{"ParameterKey": k, "ParameterValue": v} for k, v in parameters.items()],
            Capabilities=["CAPABILITY_NAMED_IAM"],
        )

    def is_allowed(self, role_name, action, resource, context=None):
        """IAM's evaluation, for attached policies that only allow, with StringEquals conditions."""
        return any(
            any(fnmatchcase(action, pattern) for pattern in to_list(statement["Action"]))
            and any(fnmatchcase(resource, pattern) for pattern in to_list(statement["Resource"]))
            and statement.get("Condition", {}).get("StringEquals", {}).items()
            <= (context or {}).items()
            for statement in self._list_statements(role_name)
        )

    def _list_statements(self, role_name):
        from moto.iam.models import iam_backends

        role = iam_backends[ACCOUNT_ID]["aws"].get_role(role_name)
        for policy in role.managed_policies.values():
            for statement in to_list(json.loads(policy.versions[0].document)["Statement"]):
                assert statement["Effect"] == "Allow"
                assert statement.get("Condition", {}).keys() <= {"StringEquals"}
                yield statement

    def record_call(self, params, model, context, **_):
        context["parameters"] = copy.deepcopy(params)
        self.calls.append((model.service_model.service_name, model.name, context["parameters"]))
        if params.get("ImageId", "").startswith("resolve:ssm:"):
            params["ImageId"] = self.public_parameters[params["ImageId"][len("resolve:ssm:") :]]

    def intercept_call(self, model, context, **_):
        """A reply in place of moto's, or None."""
        parameters = context.get("parameters", {})
        if model.name in self.denied_operations:
            return make_reply(403, Error={"Code": "AccessDenied", "Message": "Not authorized"})
        if model.name == "GetServiceQuota":
            return make_reply(
                200, Quota={"Value": self.vcpu_quotas.get(parameters["QuotaCode"], 64)}
            )
        if model.name == "SimulatePrincipalPolicy":
            return make_reply(200, EvaluationResults=self._simulate_policy(**parameters))
        if model.name == "GetParameter" and parameters["Name"] in self.public_parameters:
            return make_reply(200, Parameter={"Value": self.public_parameters[parameters["Name"]]})
        if model.name == "RunInstances" and "Placement" in parameters:
            reply = self.make_client("ec2").describe_subnets(SubnetIds=[parameters["SubnetId"]])
            zone = reply["Subnets"][0]["AvailabilityZone"]
            if zone != parameters["Placement"]["AvailabilityZone"]:
                message = f"The subnet is in the availability zone {zone}"
                return make_reply(400, Error={"Code": "InvalidParameterValue", "Message": message})
        return None

    def _simulate_policy(self, PolicySourceArn, ActionNames, ResourceArns, ContextEntries):
        context = {e["ContextKeyName"]: e["ContextKeyValues"][0] for e in ContextEntries}
        role_name, (resource,) = PolicySourceArn.rpartition("/")[2], ResourceArns
        decisions = {True: "allowed", False: "implicitDeny"}
        return [
            {
                "EvalActionName": action,
                "EvalResourceName": resource,
                "EvalDecision": decisions[self.is_allowed(role_name, action, resource, context)],
            }
            for action in ActionNames
        ]


def to_list(value):
    return value if isinstance(value, list) else [value]


def make_reply(status_code, **body):
    metadata = {"HTTPStatusCode": status_code}
    return SimpleNamespace(status_code=status_code), {**body, "ResponseMetadata": metadata}


@pytest.fixture(scope="session")
def moto_server():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOTO_EC2_LOAD_DEFAULT_AMIS", "false")
        from moto.server import ThreadedMotoServer

        port = find_free_port()
        server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
        server.start()
        yield SimpleNamespace(address=f"127.0.0.1:{port}")
        server.stop()


@pytest.fixture
def aws(moto_server, monkeypatch, tmp_path):
    """An empty account that has a default VPC and can resolve the AMI of cluster.yaml."""
    from moto.core.base_backend import BackendDict
    from ray.autoscaler._private.aws.utils import client_cache, resource_cache

    mock = AwsMock()
    for name, value in get_s3_environment(moto_server).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("AWS_PROFILE", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))  # Ray writes its SSH key there.
    handlers = [("before-parameter-build", mock.record_call), ("before-call", mock.intercept_call)]
    monkeypatch.setattr(
        botocore.handlers, "BUILTIN_HANDLERS", [*botocore.handlers.BUILTIN_HANDLERS, *handlers]
    )
    monkeypatch.setattr(boto3, "DEFAULT_SESSION", None)
    mock.public_parameters[AMI_PARAMETER] = mock.register_image(AMI_NAME)
    yield mock
    resource_cache.cache_clear()
    client_cache.cache_clear()
    BackendDict.reset()
