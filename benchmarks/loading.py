"""Time loading to shuffled tensors: python -m benchmarks.loading [CASE...] [--stock]

The product is what a reader does for a round: read spans, pack, shuffle. The limit is the bare
library doing the least that gives the same tensors. --stock adds Ray Data, and starts Ray.
"""

import argparse
import io
import json
import os
import tarfile
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.fs
import pyarrow.json
import pyarrow.parquet as pq
import torch
from kafka import KafkaConsumer, KafkaProducer, TopicPartition
from kafka.admin import KafkaAdminClient
from PIL import Image, ImageOps

from cl_runtime.cluster.runtime import open_ray_session
from cl_runtime.config.model import ModelConfig
from cl_runtime.data import s3
from cl_runtime.data.sources.factory import open_source
from cl_runtime.features.round_data import prepare_round
from cl_runtime.learning.images import pixels
from cl_runtime.policies.planning.round_planning import plan_history
from tests.support import servers

NAMES = [f"x{i}" for i in range(32)]
BATCH, GROUP, PARTITIONS = 512, 32_768, 4
IMAGE_BATCH, SIDE = 32, 224
RANDOM = np.random.default_rng(0)


def table(rows):
    columns = {name: RANDOM.standard_normal(rows, np.float32) for name in NAMES}
    return pa.table({**columns, "y": RANDOM.integers(2, size=rows).astype(np.float32)})


def batches(x, y):
    order = RANDOM.permutation(len(x))
    x, y = x.take(order, axis=0), y[order]
    pairs = zip(torch.from_numpy(x).split(BATCH), torch.from_numpy(y).split(BATCH), strict=True)
    return sum(len(inputs) for inputs, _ in pairs)


def shuffled(raw):
    x = np.stack([raw[name].to_numpy() for name in NAMES], axis=1, dtype=np.float32)
    return batches(x, raw["y"].to_numpy())


def read_rounds(location, **columns):
    config = ModelConfig(name="m", data={"history": location}, training={"epochs": 1}, **columns)
    with closing(open_source(location, config, growing=False)) as source:
        for plan in plan_history(config, source.waiting({})):
            yield prepare_round(source.read(plan.spans), config).examples


def product(location):
    rounds = read_rounds(location, label={"column": "y"}, features={"numeric": NAMES})
    return sum(batches(examples.inputs["numbers"], examples.label) for examples in rounds)


def bare_parquet(directory, system):
    rows = 0
    for info in system.get_file_info(pa.fs.FileSelector(directory)):
        file = pq.ParquetFile(info.path, filesystem=system)
        for first in range(0, file.num_row_groups, 8):
            rows += shuffled(
                file.read_row_groups(range(first, min(first + 8, file.num_row_groups)))
            )
    return rows


def bare_kafka(broker, count):
    consumer, values = KafkaConsumer(bootstrap_servers=broker, max_poll_records=8192), []
    consumer.assign([TopicPartition("rows", number) for number in range(PARTITIONS)])
    consumer.seek_to_beginning()
    while len(values) < count:
        values += [record.value for part in consumer.poll(1000).values() for record in part]
    consumer.close()
    return shuffled(pa.json.read_json(pa.BufferReader(b"\n".join(values))))


def stock_batches(dataset):
    rows = 0
    for batch in dataset.iter_torch_batches(batch_size=BATCH, local_shuffle_buffer_size=GROUP):
        rows += len(torch.stack([batch[name] for name in NAMES], dim=1))
    return rows


def stock_parquet(directory, system):
    import ray.data

    return stock_batches(ray.data.read_parquet(directory, filesystem=system))


def stock_kafka(broker):
    import ray.data

    def parse(batch):
        return pa.Table.from_pylist([json.loads(value) for value in batch["value"]])

    return stock_batches(ray.data.read_kafka("rows", bootstrap_servers=broker).map_batches(parse))


def parquet_case(directory, rows, stack, remote):
    directory.mkdir()
    for number in range(8):
        pq.write_table(
            table(rows // 8), directory / f"{number}.parquet", GROUP, use_dictionary=False
        )
    location, path, system = str(directory), str(directory), pa.fs.LocalFileSystem()
    if remote:
        server = stack.enter_context(servers.create_s3_server(directory.with_name("minio")))
        os.environ.update(servers.get_s3_environment(server))
        client = s3.create_boto_client()
        client.create_bucket(Bucket="bench")
        for file in directory.iterdir():
            client.upload_file(str(file), "bench", f"rows/{file.name}")
        location, path = "s3://bench/rows", "bench/rows"
        keys = {"access_key": servers.KEY, "secret_key": servers.SECRET, "region": "us-east-1"}
        system = pa.fs.S3FileSystem(endpoint_override=server.address, scheme="http", **keys)
    others = (partial(load, path, system) for load in (bare_parquet, stock_parquet))
    return partial(product, location), *others


def kafka_case(directory, rows, stack):
    broker = stack.enter_context(servers.create_kafka_server(directory)).address
    with closing(KafkaAdminClient(bootstrap_servers=broker)) as admin:
        admin.create_topics({"rows": {"num_partitions": PARTITIONS, "replication_factor": 1}})
    with closing(KafkaProducer(bootstrap_servers=broker, batch_size=1 << 18, linger_ms=50)) as out:
        for i, record in enumerate(table(rows).to_pylist()):
            value = json.dumps({name: round(x, 4) for name, x in record.items()}).encode()
            out.send("rows", value, partition=i % PARTITIONS)
    ours = partial(product, f"kafka://{broker}/rows")
    return ours, partial(bare_kafka, broker, rows), partial(stock_kafka, broker)


def images_case(directory, count):
    """JPEGs of about the size and weight of ImageNet's, to be cut to 224 pixels a side."""
    directory.mkdir()
    for shard in range(8):
        with tarfile.open(directory / f"{shard}.tar", "w") as archive:
            for number in range(count // 8):
                coarse = Image.fromarray(RANDOM.integers(256, size=(75, 100, 3), dtype=np.uint8))
                coarse.resize((500, 375)).save(file := io.BytesIO(), "JPEG", quality=85)
                for extension, data in (("jpg", file.getvalue()), ("cls", b"%d" % (number % 2))):
                    member = tarfile.TarInfo(f"{shard}-{number}.{extension}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))
    return [partial(load, directory) for load in (product_images, bare_images, stock_images)]


def product_images(directory):
    model = {"custom": {"use": "examples/image_model.py:ImageClassifier"}}
    columns = {"label": {"column": "cls"}, "features": {"images": ["jpg"]}, "model": model}
    rounds = read_rounds(str(directory), **columns)
    return sum(
        len(pixels(examples[rows], SIDE))
        for examples in rounds
        for rows in np.array_split(RANDOM.permutation(len(examples)), len(examples) // IMAGE_BATCH)
    )


def cut(image):
    return np.asarray(ImageOps.fit(image, (SIDE, SIDE)))


def bare_images(directory):
    def decode(path):
        with tarfile.open(path) as archive:
            files = (archive.extractfile(m) for m in archive if m.name.endswith("jpg"))
            return len(np.stack([cut(Image.open(file)) for file in files]))

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return sum(pool.map(decode, directory.iterdir()))


def stock_images(directory):
    import ray.data

    dataset = ray.data.read_webdataset(str(directory)).map(
        lambda row: {"jpg": cut(Image.fromarray(row["jpg"])), "cls": row["cls"]}
    )
    loader = dataset.iter_torch_batches(batch_size=IMAGE_BATCH, local_shuffle_buffer_size=256)
    return sum(len(batch["jpg"]) for batch in loader)


def compare(case, loaders, repeats):
    rates = {name: [] for name in loaders}
    for _ in range(repeats + 1):  # The first turn warms up.
        for name, load in loaders.items():
            wall, cpu = time.perf_counter(), time.process_time()
            rows = load()
            rates[name].append((rows / (time.perf_counter() - wall), time.process_time() - cpu))
    ours = median(rate for rate, _ in rates["product"][1:])
    for name, runs in rates.items():
        speeds, cpu = zip(*runs[1:], strict=True)
        print(
            f"{case:8}{name:8}{median(speeds):>12,.0f} rows/s ({min(speeds):,.0f} to"
            f" {max(speeds):,.0f}); {median(cpu):.2f} s of this process's CPU;"
            f" the product is {ours / median(speeds):.2f}x"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["parquet", "s3", "kafka", "images"])
    parser.add_argument("--rows", type=int, default=1 << 21, help="Kafka gets 1/16, images 1/1024")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--stock", action="store_true")
    options = parser.parse_args()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if options.stock:
            stack.enter_context(open_ray_session())
        for case in options.cases:
            if case == "images":
                ours, limit, stock = images_case(scratch / case, options.rows // 1024)
            elif case == "kafka":
                ours, limit, stock = kafka_case(scratch / case, options.rows // 16, stack)
            else:
                ours, limit, stock = parquet_case(scratch / case, options.rows, stack, case == "s3")
            loaders = {"product": ours, "limit": limit}
            compare(case, loaders | ({"stock": stock} if options.stock else {}), options.repeats)


if __name__ == "__main__":
    main()
