"""Checks that the node types' labels, resources and counts fit the model's config."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from cl_runtime.commands.check.deployment.cluster_file import ClusterFile, NodeType
from cl_runtime.commands.check.deployment.findings import check_each_node_type
from cl_runtime.commands.check.services import CheckMessage
from cl_runtime.config.model import ModelConfig
from cl_runtime.policies.scheduling.placement import MARKET, ROLE, ZONE

NODE_TYPE = "cl-node-type"
_ALLOWED_LABEL_VALUES = {ROLE: ("head", "serve", "train"), MARKET: ("spot", "on-demand")}


def check_labels(cluster: ClusterFile) -> Iterator[CheckMessage]:
    return check_each_node_type(cluster.node_types, lambda t: _check_labels(t, cluster))


def _check_labels(node_type: NodeType, cluster: ClusterFile) -> Iterator[CheckMessage]:
    labels = node_type.labels
    for key, allowed in _ALLOWED_LABEL_VALUES.items():
        if key in labels and labels[key] not in allowed:
            yield "error", f"the label {key} is {labels[key]}: use one of {', '.join(allowed)}"
    if node_type.is_head and node_type.is_spot:
        yield "warning", "a preemption would end the whole cluster: make the head on-demand"
    if cluster.has_roles and ROLE not in labels and not node_type.is_head:
        yield "warning", f"no worker uses a node without a role: add the label {ROLE}"
    if labels.get(NODE_TYPE, node_type.name) != node_type.name:
        yield "error", f"the label {NODE_TYPE} is {labels[NODE_TYPE]}: set it to the type's name"
    scales = node_type.min_count < node_type.max_count
    missing = [key for key in (NODE_TYPE, MARKET, ZONE) if key not in labels]
    if labels.get(ROLE) == "train" and scales and missing:
        yield (
            "warning",
            f"a refused node type would be requested again: add the labels {', '.join(missing)}",
        )


def check_training_capacity(config: ModelConfig, cluster: ClusterFile) -> Iterator[CheckMessage]:
    workers = config.workers
    node_types = [t for t in cluster.list_training_types() if t.max_count]
    if not node_types:
        yield "error", f"no node can train: add a node type with the label `{ROLE}: train`"
        return
    yield from _check_markets(config, node_types)
    if unknown := [t.name for t in node_types if t.resources is None]:
        yield "warning", f"make sure that workers.count fits: the GPUs of {unknown[0]} are unknown"
        return
    uses_gpus = workers.device != "cpu" and any(t.gpu_count for t in node_types)
    if workers.device == "cuda" and not uses_gpus:
        yield "error", "no training node has a GPU: add a GPU node type, or set workers.device: cpu"
        return
    request = {"CPU": 1.0, "GPU": float(uses_gpus)}
    required_count = workers.count * (1 + workers.standby)
    setting = f"workers.count{' with workers.standby' * workers.standby}"
    by_zone: dict[str | None, list[NodeType]] = defaultdict(list)
    for node_type in node_types:
        by_zone[node_type.labels.get(ZONE)].append(node_type)
    capacity = _count_slots(node_types, request, cluster)
    zone_capacity = max(_count_slots(types, request, cluster) for types in by_zone.values())
    fix = f"raise {_get_limit_name(cluster)}, or lower workers.count"
    if capacity < required_count:
        yield "error", f"{setting} needs {required_count} workers, and {capacity} fit: {fix}"
    elif zone_capacity < workers.count:
        yield "error", f"a group stays in one zone, where {zone_capacity} workers fit: {fix}"
    else:
        device = "GPU" if uses_gpus else "CPU"
        yield "ok", f"{required_count} of at most {capacity} {device} workers are needed"


def _check_markets(config: ModelConfig, node_types: Sequence[NodeType]) -> Iterator[CheckMessage]:
    if not all(node_type.is_spot for node_type in node_types):
        return
    fix = f"add a training node type with the label `{MARKET}: on-demand`"
    if config.workers.market == "on-demand":
        yield "error", f"workers.market is on-demand, and all training nodes are spot: {fix}"
    elif config.workers.on_demand_after is not None:
        yield "warning", f"without spot capacity, training stops: {fix}"


def check_serving_capacity(config: ModelConfig, cluster: ClusterFile) -> Iterator[CheckMessage]:
    serving, node_types = config.serving, cluster.list_serving_types()
    if not (serving.cpus or serving.gpus):
        return
    if unknown := [t.name for t in node_types if t.resources is None]:
        yield "warning", f"make sure that the replicas fit: the GPUs of {unknown[0]} are unknown"
        return
    capacity = _count_slots(node_types, {"CPU": serving.cpus, "GPU": serving.gpus}, cluster)
    replica = f"serving.cpus {serving.cpus:g} and serving.gpus {serving.gpus:g}"
    message = f"{capacity} replicas with {replica} fit, and serving"
    fix = f"raise {_get_limit_name(cluster)} of the serving nodes"
    if not capacity:
        fix = f"add a node type that has them, with the label `{ROLE}: serve`"
        yield "error", f"no serving node fits {replica}: {fix}"
    elif capacity < serving.replicas:
        yield "error", f"{message}.replicas is {serving.replicas}: {fix}"
    elif capacity < (serving.max_replicas or 0):
        yield "warning", f"{message}.max_replicas is {serving.max_replicas}: {fix}"
    else:
        yield "ok", f"{capacity} replicas with {replica} fit"


def _count_slots(
    node_types: Sequence[NodeType], request: dict[str, float], cluster: ClusterFile
) -> int:
    """How many actors with `request` fit on these node types, within the cluster's limits."""
    others = [t for t in cluster.node_types if t not in node_types and not t.is_head]
    remaining_nodes, slot_count = cluster.max_workers - sum(t.min_count for t in others), 0
    sized = [(_count_node_slots(node_type, request), node_type) for node_type in node_types]
    for node_slots, node_type in sorted(sized, key=lambda pair: -pair[0]):
        node_count = 1 if node_type.is_head else min(node_type.max_count, remaining_nodes)
        remaining_nodes -= 0 if node_type.is_head else node_count
        slot_count += node_count * node_slots
    return slot_count


def _count_node_slots(node_type: NodeType, request: dict[str, float]) -> int:
    # A launcher file may omit the CPU count, which then sets no limit.
    resources = {"CPU": 1024, "GPU": 0} | (node_type.resources or {})
    counts = [math.floor(resources[name] / amount) for name, amount in request.items() if amount]
    if 0 < request["GPU"] < 1:  # Ray does not spread a fraction over two GPUs.
        counts.append(int(resources["GPU"]) * math.floor(1 / request["GPU"]))
    return min(counts)


def _get_limit_name(cluster: ClusterFile) -> str:
    return "maxReplicas" if cluster.provider == "kuberay" else "max_workers"
