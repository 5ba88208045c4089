"""Start Ray Serve with throughput settings, and deploy models on it."""

import http.client
import logging
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError

from cl_runtime.cluster.provisioner import wait_for_serving_node
from cl_runtime.cluster.ray_internals import HEAD_NODE_RESOURCES, get_serve_address
from cl_runtime.config.model import ModelConfig
from cl_runtime.errors import ConfigError, UnavailableError
from cl_runtime.policies.scheduling.placement import ROLE, Node, select_shared_gpu_node
from cl_runtime.serving.deployment.config_broadcast import broadcast_configs
from cl_runtime.serving.deployment.replica import build_application
from cl_runtime.serving.http.access import check_exposure, create_listener, is_loopback

APP_NAME = "cl-runtime"
_SERVE_FLAGS = {
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
    "RAY_SERVE_ENABLE_HA_PROXY": "1",
    # These metrics parse a log line per request in Python, and duplicate those of /metrics.
    "RAY_SERVE_HAPROXY_METRICS_ENABLED": "0",
    "RAY_SERVE_HAPROXY_NBTHREAD": str(min(4, max(1, (os.cpu_count() or 1) // 4))),
    "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "2",
    # On a busy machine a proxy exceeds Serve's default startup timeout, and is killed.
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "1000",
}
_PORT_VARIABLES = (
    "RAY_SERVE_HAPROXY_METRICS_PORT",
    "RAY_SERVE_HAPROXY_STATS_PORT",
    "RAY_SERVE_FALLBACK_PROXY_HTTP_PORT",
)
_LOGGING_CONFIG = {"log_level": "ERROR", "enable_access_log": False}


def deploy_models(configs: Sequence[ModelConfig], host: str = "127.0.0.1", port: int = 8000) -> str:
    """Serve `configs` on the current Ray cluster, and return the base URL once it responds.

    The application outlives the caller. Replicas that already serve the same configs keep running;
    others are replaced once their successors are ready. `port=0` selects a free port.
    """
    check_exposure(host)
    host = "127.0.0.1" if host == "localhost" else host
    app = build_application(configs, _find_shared_gpu_node(configs), **_get_placement_options(host))
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    try:
        port = _start_serve(host, port)
        broadcast_configs(configs, configs)
        serve.run(app, name=APP_NAME)
    except (RayError, RuntimeError, TimeoutError) as error:
        raise UnavailableError(f"the server did not start: {error}") from None
    url_host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    _wait_until_live(url_host, port)
    return f"http://[{url_host}]:{port}" if ":" in url_host else f"http://{url_host}:{port}"


def _find_shared_gpu_node(configs: Sequence[ModelConfig]) -> dict[str, str] | None:
    worker_configs = {config.workers for config in configs if config.workers.device != "cpu"}
    required_gpu_count = sum(w.count * (1 + w.standby) for w in worker_configs) + sum(
        config.serving.gpus * (config.serving.max_replicas or config.serving.replicas)
        for config in configs
    )
    nodes = [
        Node(node["NodeID"], int(node["Resources"].get("GPU", 0)), node["Labels"])
        for node in ray.nodes()
        if node["Alive"]
    ]
    return select_shared_gpu_node(nodes, required_gpu_count)


def _get_placement_options(host: str) -> dict[str, Any]:
    if is_loopback(host):  # Only the head's own proxy could reach such a replica.
        return {"resources": HEAD_NODE_RESOURCES}
    return {"label_selector": {ROLE: "serve"}} if wait_for_serving_node() else {}


def _start_serve(host: str, port: int) -> int:
    if address := get_serve_address():
        running_host, running_port = address
        if running_host != host or port not in (0, running_port):
            raise ConfigError(
                f"Ray Serve already listens on {running_host}:{running_port} in this cluster: "
                "use that host and port, or stop it with `serve shutdown`"
            )
        return running_port
    # Serve's auxiliary ports have fixed defaults, which would allow only one run per machine.
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(create_listener(host, p))
            for p in (port, *[0] * len(_PORT_VARIABLES))
        ]
        port, *other_ports = (listener.getsockname()[1] for listener in sockets)
    flags = _SERVE_FLAGS | dict(zip(_PORT_VARIABLES, map(str, other_ports), strict=True))
    serve.start(
        proxy_location="HeadOnly" if is_loopback(host) else "EveryNode",
        http_options={"host": host, "port": port, "request_timeout_s": 60},
        logging_config=_LOGGING_CONFIG,
        controller_options={
            "runtime_env": {"env_vars": {k: os.environ.get(k, v) for k, v in flags.items()}}
        },
    )
    return port


def _wait_until_live(host: str, port: int, timeout: float = 60) -> None:
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        connection = http.client.HTTPConnection(host, port, timeout=5)
        with suppress(OSError, http.client.HTTPException), closing(connection):
            connection.request("GET", "/v2/health/live")
            if connection.getresponse().status == 200:
                return
        time.sleep(0.05)
    raise UnavailableError(f"the server on {host}:{port} did not respond within {timeout:.0f} s")
