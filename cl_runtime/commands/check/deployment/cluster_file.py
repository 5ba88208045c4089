"""A cluster's node types, read from a launcher file or a KubeRay manifest by Ray's own code."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jsonschema
import yaml

from cl_runtime.cluster.ray_internals import derive_autoscaling_config, prepare_launcher_config
from cl_runtime.errors import ConfigError
from cl_runtime.policies.scheduling.placement import MARKET, ROLE

_CLUSTER_SPEC_KEYS = {"RayJob": "rayClusterSpec", "RayService": "rayClusterConfig"}


@dataclass
class NodeType:
    """A launcher node type, or a KubeRay group."""

    name: str
    is_head: bool
    labels: dict[str, str]
    resources: dict[str, float] | None
    """Ray's resources of one node, or None while only the machine or the cloud knows them."""
    min_count: int
    max_count: int
    image: str | None
    install_commands: str
    mount_paths: list[str] = field(default_factory=list)
    """The directories that the file mounts from storage outside the node."""
    node_config: dict[str, Any] = field(default_factory=dict)
    """The provider's settings: the arguments of RunInstances on AWS, the pod spec on Kubernetes."""

    @property
    def gpu_count(self) -> float:
        return (self.resources or {}).get("GPU", 0)

    @property
    def is_spot(self) -> bool:
        return self.labels.get(MARKET) == "spot"


@dataclass
class ClusterFile:
    """A launcher file with Ray's defaults filled in, or a KubeRay resource."""

    path: Path
    provider: str
    """`aws`, `local`, `kuberay` or another of Ray's provider types."""
    document: dict[str, Any]
    node_types: list[NodeType]
    max_workers: int

    @property
    def head(self) -> NodeType:
        return next(node_type for node_type in self.node_types if node_type.is_head)

    @property
    def has_roles(self) -> bool:
        return any(ROLE in node_type.labels for node_type in self.node_types)

    def list_training_types(self) -> list[NodeType]:
        return [t for t in self.node_types if not self.has_roles or t.labels.get(ROLE) == "train"]

    def list_serving_types(self) -> list[NodeType]:
        dedicated = [t for t in self.node_types if t.labels.get(ROLE) == "serve"]
        return dedicated or [t for t in self.node_types if t.labels.get(ROLE) != "train"]


def load_cluster_file(path: str | os.PathLike[str]) -> ClusterFile:
    """Raise ConfigError if Ray's launcher or autoscaler would reject the file."""
    path = Path(path)
    try:
        documents = [d for d in yaml.safe_load_all(path.read_bytes()) if isinstance(d, dict)]
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{path} is not valid YAML: {error}") from None
    try:
        for document in documents:
            if document.get("kind") in ("RayCluster", *_CLUSTER_SPEC_KEYS):
                return _load_kuberay_resource(path, document)
            if "provider" in document:
                return _load_launcher_config(path, document)
    except jsonschema.ValidationError as error:
        location = error.json_path.removeprefix("$").removeprefix(".") or "the top level"
        raise ConfigError(f"{path}: correct {location}: {error.message}") from None
    except KeyError as error:
        raise ConfigError(f"{path}: add the missing key {error}") from None
    # Ray fills in defaults before it validates, so a value of the wrong type can raise anything.
    except Exception as error:
        raise ConfigError(f"{path}: Ray rejects the file: {error}") from None
    raise ConfigError(
        f"{path} is neither a launcher file (it has no `provider`) nor a manifest with a "
        "RayCluster, RayJob or RayService"
    )


def get_cluster_spec(resource: dict[str, Any]) -> dict[str, Any]:
    """The RayClusterSpec of a KubeRay resource."""
    key = _CLUSTER_SPEC_KEYS.get(resource["kind"])
    return dict(resource["spec"][key] if key else resource["spec"])


def list_groups(cluster_spec: dict[str, Any]) -> list[dict[str, Any]]:
    """The head's group, then the workers'."""
    return [cluster_spec["headGroupSpec"], *cluster_spec.get("workerGroupSpecs", [])]


def _load_launcher_config(path: Path, document: dict[str, Any]) -> ClusterFile:
    config = prepare_launcher_config(document)
    provider, node_types = config["provider"]["type"], []
    specs = config["available_node_types"]
    head_name = config["head_node_type"]
    entries = [(name, spec, name == head_name) for name, spec in specs.items()]
    if provider == "local":  # Ray gives all these machines one node type.
        entries = [("head", specs[head_name], True), ("worker", specs[head_name], False)]
    for name, spec, is_head in entries:
        kind = "head" if is_head else "worker"
        docker = config["docker"] | ({} if is_head else spec.get("docker", {}))
        setup_commands = spec.get(f"{kind}_setup_commands", config[f"{kind}_setup_commands"])
        run_options = " ".join(
            docker.get("run_options", []) + docker.get(f"{kind}_run_options", [])
        )
        image = docker.get(f"{kind}_image", docker.get("image"))
        host_commands = spec.get("initialization_commands", config["initialization_commands"])
        mount_paths = (
            re.findall(r"(?:-v|--volume)[ =][^:\s]+:([^:\s]+)", run_options)
            if image
            else re.findall(r"\bmount .* (/\S+)", "\n".join(host_commands + setup_commands))
        )
        labels = _parse_labels_option(" ".join(config[f"{kind}_start_ray_commands"]))
        resources = spec.get("resources", {})
        node_types.append(
            NodeType(
                name=name,
                is_head=is_head,
                labels=labels | spec.get("labels", {}),
                resources=resources if "GPU" in resources else None,
                min_count=1 if is_head else spec["min_workers"],
                max_count=1 if is_head else spec["max_workers"],
                image=image,
                install_commands="\n".join(setup_commands),
                mount_paths=mount_paths,
                node_config=spec["node_config"],
            )
        )
    return ClusterFile(path, provider, config, node_types, config["max_workers"])


def _parse_labels_option(command: str) -> dict[str, str]:
    """
    >>> _parse_labels_option("ray start --labels='cl-role=train,rack=2' --block")
    {'cl-role': 'train', 'rack': '2'}
    """
    option = re.search(r"--labels[= ](\S+)", command)
    return dict(re.findall(r"([\w./-]+)=([\w.-]*)", option[1])) if option else {}


def _load_kuberay_resource(path: Path, resource: dict[str, Any]) -> ClusterFile:
    spec = get_cluster_spec(resource)
    # The defaults of the CRD, which the API server would fill in.
    defaults = {"minReplicas": 0, "maxReplicas": 2**31 - 1}
    spec["workerGroupSpecs"] = [defaults | group for group in spec.get("workerGroupSpecs", [])]
    for group in list_groups(spec):
        resources = group["template"]["spec"]["containers"][0].get("resources") or {}
        if empty_keys := [key for key, value in resources.items() if value is None]:
            name = group.get("groupName", "the head group")
            raise ValueError(f"resources.{empty_keys[0]} of {name} is empty: fill it in")
    config = derive_autoscaling_config(spec)
    if len(config["available_node_types"]) < len(groups := list_groups(spec)):
        raise ValueError("give each worker group a groupName of its own")
    node_types = []
    for (name, derived), group in zip(config["available_node_types"].items(), groups, strict=True):
        pod, is_head = group["template"]["spec"], name == config["head_node_type"]
        container = pod["containers"][0]
        commands = [*container.get("command", []), *container.get("args", [])]
        shared_volumes = {
            volume["name"]
            for volume in pod.get("volumes", [])
            if volume.keys() & {"persistentVolumeClaim", "nfs", "csi"}
        }
        mounts = container.get("volumeMounts", [])
        node_types.append(
            NodeType(
                name=name,
                is_head=is_head,
                labels=derived["labels"],
                resources=derived["resources"],
                min_count=1 if is_head else derived["min_workers"],
                max_count=1 if is_head else derived["max_workers"],
                image=container["image"],
                install_commands=" ".join(commands),
                mount_paths=[m["mountPath"] for m in mounts if m["name"] in shared_volumes],
                node_config=pod,
            )
        )
    return ClusterFile(path, "kuberay", resource, node_types, config["max_workers"])
