"""Turn EC2's spot interruption notice into a drain of this node, which Ray does not do itself.

A spot node's start command runs it. It queries only the address in --metadata.
"""

import argparse
import http.client
import json
import logging
import time
from contextlib import closing
from datetime import datetime

from cl_runtime.cluster.ray_internals import drain_node

logger = logging.getLogger(__name__)


def read_notice(metadata: str) -> float | None:
    """The instance's announced termination time, or None. `metadata` is HOST[:PORT]."""
    ttl_header = {"X-aws-ec2-metadata-token-ttl-seconds": "60"}
    token = _send_request(metadata, "PUT", "/latest/api/token", ttl_header)
    if token is None:
        raise OSError("the metadata service gave no token")
    token_header = {"X-aws-ec2-metadata-token": token}
    notice = _send_request(metadata, "GET", "/latest/meta-data/spot/instance-action", token_header)
    return datetime.fromisoformat(json.loads(notice)["time"]).timestamp() if notice else None


def wait_for_notice(metadata: str, interval: float = 2) -> float:
    is_failing = False
    while True:
        try:
            if deadline := read_notice(metadata):
                return deadline
            is_failing = False
        except (OSError, http.client.HTTPException, ValueError, LookupError, TypeError) as error:
            if not is_failing:
                logger.warning("cannot read the spot notice, and will keep trying: %r", error)
            is_failing = True
        time.sleep(interval)


def request_drain(address: str, deadline: float, node: str | None = None) -> None:
    """Drain `node`, by default this machine's, in the cluster at `address`."""
    import ray

    if node is None:
        with ray.init(address=address, log_to_driver=False):
            node = ray.get_runtime_context().get_node_id()
    drain_node(address, node, deadline)


def _send_request(host: str, method: str, path: str, headers: dict[str, str]) -> str | None:
    with closing(http.client.HTTPConnection(host, timeout=2)) as connection:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        if response.status not in (200, 404):
            raise OSError(f"{method} {path}: status {response.status}")
        return response.read().decode() if response.status == 200 else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--metadata", required=True, metavar="HOST[:PORT]")
    parser.add_argument("--ray", required=True, metavar="HEAD:PORT")
    parser.add_argument("--node", help="a Ray node's id, where a machine has several")
    options = parser.parse_args()
    request_drain(options.ray, wait_for_notice(options.metadata), options.node)


if __name__ == "__main__":
    main()
