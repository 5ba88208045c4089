"""A node provider for Ray's autoscaler, whose instances are raylets on this machine."""

import json
import uuid
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

from ray._private import ray_constants
from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider
from ray.autoscaler.tags import TAG_RAY_USER_NODE_TYPE


class SpotProvider(FakeMultiNodeProvider):
    """Refuses the node types that are listed in the JSON file at `refused_types_path`."""

    def create_node_with_resources_and_labels(self, node_config, tags, count, resources, labels):
        refused_types = json.loads(Path(self.provider_config["refused_types_path"]).read_text())
        if tags[TAG_RAY_USER_NODE_TYPE] in refused_types:
            raise RuntimeError("InsufficientInstanceCapacity")
        super().create_node_with_resources_and_labels(node_config, tags, count, resources, labels)

    def _create_node_with_resources_and_labels(self, *arguments):
        """On a busy machine a raylet can miss its fixed startup timeout, which is no refusal."""
        for _ in range(2):
            with suppress(Exception):
                return self._start_node(*arguments)
        return self._start_node(*arguments)

    def _start_node(self, *arguments):
        # A starting node empties its runtime env directory, which all would share by default.
        directory_name = f"runtime_resources_{uuid.uuid4().hex}"
        with self.lock, patch.object(ray_constants, "DEFAULT_RUNTIME_ENV_DIR_NAME", directory_name):
            super()._create_node_with_resources_and_labels(*arguments)
