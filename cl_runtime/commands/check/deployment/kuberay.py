"""Checks of a KubeRay manifest: the operator's own rules, and what a run needs of the pods."""

from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from cl_runtime.commands.check.deployment.cluster_file import (
    ClusterFile,
    NodeType,
    get_cluster_spec,
    list_groups,
)
from cl_runtime.commands.check.deployment.findings import check_each_node_type
from cl_runtime.commands.check.services import CheckMessage
from cl_runtime.policies.scheduling.placement import MARKET, ZONE
from cl_runtime.serving.http.access import PREDICT_TOKEN

_DRAIN_TIMEOUT_VARIABLE = "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"
_DEFAULT_TIMEOUT_SECONDS = 30
"""Of both Ray's drain and a pod's termination grace period."""
_ZONE_SELECTOR = "topology.kubernetes.io/zone"
_MARKET_SELECTORS = ("karpenter.sh/capacity-type", "eks.amazonaws.com/capacityType")


def check_kuberay_manifest(cluster: ClusterFile) -> Iterator[CheckMessage]:
    spec = get_cluster_spec(cluster.document)
    yield (
        "ok",
        f"Ray's autoscaler accepts {cluster.path}. `kubectl apply --dry-run=server` checks the "
        "other fields against the operator's schema",
    )
    if any("labels" in group.get("rayStartParams", {}) for group in list_groups(spec)):
        yield "error", "KubeRay rejects rayStartParams.labels: move them to the group's `labels`"
    if (spec.get("authOptions") or {}).get("mode") != "token":
        yield "warning", "any pod can run code in this cluster: set `authOptions: {mode: token}`"
    elif not spec.get("rayVersion"):
        yield "error", "KubeRay rejects authOptions without rayVersion: set it to the image's"
    yield from _check_autoscaler(cluster, spec)
    yield from check_each_node_type(cluster.node_types, _check_group)
    if cluster.document["kind"] == "RayJob":
        yield from _check_job(cluster.document["spec"], cluster.head)


def _check_autoscaler(cluster: ClusterFile, spec: dict[str, Any]) -> Iterator[CheckMessage]:
    version = spec.get("autoscalerOptions", {}).get("version")
    variable = _get_environment(cluster.head).get("RAY_enable_autoscaler_v2")
    if not spec.get("enableInTreeAutoscaling"):
        workers = [t.labels for t in cluster.list_training_types() if not t.is_head]
        groups = [g for g in spec.get("workerGroupSpecs", []) if g.get("labels", {}) in workers]
        if groups and not any(g.get("replicas") or g.get("minReplicas") for g in groups):
            yield "error", "no training pod would start: set `enableInTreeAutoscaling: true`"
    elif cluster.has_roles and version != "v2" and variable not in ("1", "true"):
        yield "error", "autoscaler v1 ignores node labels: set `autoscalerOptions: {version: v2}`"


def _check_group(group: NodeType) -> Iterator[CheckMessage]:
    if group.min_count > group.max_count:
        yield "error", f"minReplicas exceeds maxReplicas: raise that to {group.min_count}"
    zone, selector = group.labels.get(ZONE), group.node_config.get("nodeSelector", {})
    if zone and selector.get(_ZONE_SELECTOR) != zone and "affinity" not in group.node_config:
        yield "error", f"pods can start outside {zone}: set the nodeSelector {_ZONE_SELECTOR} to it"
    for key in selector.keys() & _MARKET_SELECTORS:
        market = "spot" if str(selector[key]).lower() == "spot" else "on-demand"
        if group.labels.get(MARKET, market) != market:
            yield (
                "error",
                f"the nodeSelector {key} is {selector[key]}: set the label {MARKET} to {market}",
            )
    if not group.is_spot:
        return
    grace_period = group.node_config.get("terminationGracePeriodSeconds", _DEFAULT_TIMEOUT_SECONDS)
    timeout = float(
        _get_environment(group).get(_DRAIN_TIMEOUT_VARIABLE) or _DEFAULT_TIMEOUT_SECONDS
    )
    if not _DEFAULT_TIMEOUT_SECONDS < timeout < grace_period:
        yield (
            "warning",
            f"a preempted pod has {min(timeout, grace_period):g} s to commit its round: set "
            f"terminationGracePeriodSeconds to 120 and {_DRAIN_TIMEOUT_VARIABLE} to 110",
        )


def _check_job(job_spec: dict[str, Any], head: NodeType) -> Iterator[CheckMessage]:
    if not job_spec.get("backoffLimit"):
        yield "warning", "the job would not restart after a failure: set spec.backoffLimit"
    mounts = [
        mount["mountPath"] for mount in head.node_config["containers"][0].get("volumeMounts", [])
    ]
    for path in map(PurePosixPath, job_spec.get("entrypoint", "").split()):
        is_config = path.is_absolute() and path.suffix in (".yaml", ".yml")
        if is_config and not any(map(path.is_relative_to, mounts)):
            yield (
                "warning",
                f"the head mounts no volume at {path}: mount it, or put it in the image",
            )
    has_token = (
        PREDICT_TOKEN in _get_environment(head)
        or PREDICT_TOKEN in job_spec.get("runtimeEnvYAML", "")
        or "envFrom" in head.node_config["containers"][0]
    )
    if "--host" not in job_spec.get("entrypoint", ""):
        yield "warning", "no Service could reach serving: add `--host 0.0.0.0` to the entrypoint"
    elif not has_token:
        yield "error", f"--host needs a bearer token: give the head {PREDICT_TOKEN} from a Secret"


def _get_environment(group: NodeType) -> dict[str, str | None]:
    return {v["name"]: v.get("value") for v in group.node_config["containers"][0].get("env", [])}
