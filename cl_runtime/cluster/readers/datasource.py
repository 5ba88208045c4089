"""The Ray Data datasource: one long-running read task that turns round plans into blocks."""

import logging
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import ray
from ray.data import Datasource, ReadTask
from ray.data.block import BlockMetadata

from cl_runtime.cluster.readers.blocks import make_blocks
from cl_runtime.cluster.readers.round_reader import RoundReader
from cl_runtime.cluster.rpc.message_queue import get_local_node_selector
from cl_runtime.errors import ClError
from cl_runtime.store.blobs.request_log import record_requests


class RoundsDatasource(Datasource):
    """Reads each (request ID, config, plan) sent to its channel, until it receives None."""

    def __init__(self, message_queue: Any, channel: str) -> None:
        super().__init__()
        self._message_queue, self._channel = message_queue, channel

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, *args: Any, **kwargs: Any) -> list[ReadTask]:
        metadata = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        return [ReadTask(self._read, metadata)]

    def _read(self) -> Iterator[pa.Table]:
        if not ray.get(self._message_queue.claim_channel.remote(self._channel)):
            # Ray has retried this task, which would miss the requests that it had already taken.
            raise RuntimeError("the reader died")
        with record_requests():
            yield from self._serve_requests()

    def _serve_requests(self) -> Iterator[pa.Table]:
        reader = RoundReader()
        while request := ray.get(self._message_queue.get.remote(f"{self._channel}/0")):
            request_id, config, plan = request
            try:
                result: object = reader.read(config, plan)
            except ClError as error:
                result = error
            yield from make_blocks(request_id, result)


def stream_blocks(message_queue: Any, channel: str) -> Iterator[Any]:
    """Run the datasource, and yield a reference to each block as soon as it is read."""
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    dataset = ray.data.read_datasource(
        RoundsDatasource(message_queue, channel),
        override_num_blocks=1,
        num_cpus=0,
        label_selector=get_local_node_selector(),
    )
    dataset.context.enable_progress_bars = False
    # The controller bounds what is read ahead. Ray Data's budget is empty without training nodes.
    dataset.context.set_config("backpressure_policies.enabled", [])
    dataset.context.target_max_block_size = 1
    dataset.context.execution_no_progress_timeout_s = -1
    dataset.context.execution_options.preserve_order = True
    for bundle in dataset.iter_internal_ref_bundles():
        yield from bundle.block_refs
