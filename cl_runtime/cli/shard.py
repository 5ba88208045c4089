"""`shard`."""

from typing import Annotated

import typer

from cl_runtime.cli.output import ConfigArgument, JsonOption, print_fields, print_json


def shard(
    config: ConfigArgument,
    destination: Annotated[str, typer.Argument(help="An empty directory or s3:// prefix.")],
    shard_mb: Annotated[float, typer.Option(help="A shard's size, uncompressed.")] = 256,
    seed: Annotated[int, typer.Option(help="Of the shuffle.")] = 0,
    json: JsonOption = False,
) -> None:
    """Write data.history as shuffled Parquet shards, with a manifest.

    Example: cl-runtime shard flights.yaml s3://ml/flights-shards
    """
    from cl_runtime.config.load import load_config
    from cl_runtime.data.shards import write_shards

    manifest = write_shards(load_config(config), destination, shard_mb=shard_mb, seed=seed)
    if json:
        return print_json(manifest)
    total_mb = sum(shard.bytes for shard in manifest.shards) / 1e6
    rejected = "\n".join([f"{manifest.rejected:,}", *manifest.reasons[:3]])
    print_fields(
        [
            ("shards", f"{len(manifest.shards):,} in {destination}, {total_mb:,.1f} MB"),
            ("rows", f"{manifest.rows:,}"),
            ("rejected", rejected if manifest.rejected else None),
        ]
    )
