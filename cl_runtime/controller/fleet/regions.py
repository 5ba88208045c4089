"""Warn when data must cross regions to reach the workers."""

import logging
import re

from cl_runtime.config.fleet import FleetConfig
from cl_runtime.config.model import ModelConfig
from cl_runtime.data import s3
from cl_runtime.errors import ClError
from cl_runtime.store.blobs.blob_store import open_blob_store

logger = logging.getLogger(__name__)


def list_region_warnings(config: ModelConfig, fleet: FleetConfig) -> list[str]:
    """Empty unless `fleet.region` is set. Only the config's own buckets are queried."""
    if fleet.region is None:
        return []
    locations = {"data.history": config.data.history, "data.stream": config.data.stream}
    warnings = []
    for key, location in (locations | {"store": config.store}).items():
        try:
            if location and (region := _get_region(location, fleet)) not in (None, fleet.region):
                summary = f"{key} is in {region} and the workers are in {fleet.region}"
                warnings.append(
                    f"{summary}: {_describe_egress_cost(key, location, fleet.prices.egress_per_gb)}"
                )
        except (ClError, FileNotFoundError) as error:
            logger.debug("the region of %s is unknown: %s", location, error)
    return warnings


def _get_region(location: str, fleet: FleetConfig) -> str | None:
    if prefixes := [prefix for prefix in fleet.data_regions if location.startswith(prefix)]:
        return fleet.data_regions[max(prefixes, key=len)]
    if not location.startswith("s3://"):
        return None
    with s3.translate_errors(location):
        response = s3.create_boto_client().head_bucket(Bucket=s3.split_url(location)[0])
    return response.get("BucketRegion") or None


def _describe_egress_cost(key: str, location: str, per_gb: float) -> str:
    price = f"{per_gb:g} a GB" if per_gb else "egress (set prices.egress_per_gb to see how much)"
    if key != "data.history":
        return f"it costs {price}"
    if per_gb and location.startswith("s3://"):
        bucket, path = s3.split_url(location)
        gb = (
            sum(open_blob_store(f"s3://{bucket}").list_sizes(re.split(r"[*?[]", path)[0]).values())
            / 1e9
        )
        price = f"{gb * per_gb:,.2f} for {gb:,.1f} GB"
    return f"each pass costs {price}. `cl-runtime shard CONFIG DESTINATION` copies it over once"
