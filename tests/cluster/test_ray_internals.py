"""Contracts of the private Ray APIs.

Draining and autoscaling run in end_to_end.py, and the config readers in the deployment tests.
"""

import ast
import inspect
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import ray
from ray import serve
from ray.autoscaler.v2.instance_manager.reconciler import Reconciler
from ray.core.generated import autoscaler_pb2, common_pb2
from ray.serve.handle import DeploymentHandle

import cl_runtime
from cl_runtime.cluster import ray_internals
from cl_runtime.policies.scheduling.capacity_search import AutoscalerStatus


def list_imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def test_no_other_module_imports_a_private_ray_api():
    importers = {
        path.name
        for path in Path(cl_runtime.__file__).parent.rglob("*.py")
        for name in list_imports(path)
        if name.startswith("ray.")
        and any(part in name for part in ("._", ".core.", ".experimental."))
    }
    assert importers == {"ray_internals.py"}


def test_importing_the_module_does_not_import_ray():
    code = f"import sys, {ray_internals.__name__}; assert 'ray' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_node_state(ray_cluster):
    node_id = ray.get_runtime_context().get_node_id()
    assert ray_internals.get_free_resources()[node_id].keys() >= {
        *ray_internals.HEAD_NODE_RESOURCES
    }
    assert not ray_internals.get_draining_nodes()
    assert ray_internals.get_autoscaler_status() is None


def test_key_value_store(ray_cluster):
    assert ray_internals.get_cluster_value("contract") is None
    for value in ("first", b"second"):
        ray_internals.put_cluster_value("contract", value)
    assert ray_internals.get_cluster_value("contract") == b"second"


def test_autoscaling_state_is_parsed():
    state = autoscaler_pb2.AutoscalingState()
    for failed_ts in (7, 9, 8):
        state.failed_instance_requests.add(ray_node_type_name="spot", failed_ts=failed_ts)
    state.pending_instances.add(details="installing ray")
    bundles = state.infeasible_gang_resource_requests.add().bundle_selectors.add()
    request = bundles.resource_requests.add(resources_bundle={"GPU": 1})
    add_constraint = request.label_selectors.add().label_constraints.add
    add_constraint(label_key="zone", operator=common_pb2.LABEL_OPERATOR_IN, label_values="a")
    add_constraint(label_key="type", operator=common_pb2.LABEL_OPERATOR_NOT_IN, label_values="yx")
    assert ray_internals.parse_autoscaling_state(state) == AutoscalerStatus(
        {"spot": 9}, [({"GPU": 1}, {"zone": "a", "type": "!in(x,y)"})], is_installing=True
    )
    assert 'details="installing ray"' in inspect.getsource(Reconciler._install_ray)


def test_serve_takes_a_version_and_a_separate_router_loop():
    deployment = serve.deployment(type("Replica", (), {}))
    assert ray_internals.set_deployment_version(deployment, "v1")._version == "v1"
    handle = DeploymentHandle("deployment", "application", _create_router=lambda **_: object())
    ray_internals.allow_blocking_calls(handle)
    assert handle.init_options._run_router_in_separate_loop


@pytest.mark.usefixtures("ray_cluster")
def test_trainer_prepares_workers_and_omits_the_callbacks_that_start_actors():
    from ray.train.torch import TorchTrainer
    from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError

    def train():
        pass

    def list_names(callbacks):
        return {type(callback).__name__ for callback in callbacks}

    first, *others = ray_internals.create_trainer(train, print)._create_default_callbacks()
    omitted = list_names(TorchTrainer(train)._create_default_callbacks()) - list_names(others)
    assert omitted == {"DatasetsCallback", "PlacementGroupCleanerCallback"}
    calls = []
    assert hasattr(type(first).__base__, "before_init_train_context")
    first.before_init_train_context([SimpleNamespace(execute_async=calls.append)])
    assert calls == [print]
    assert ray_internals.is_startup_timeout(WorkerGroupStartupTimeoutError(num_workers=1))
