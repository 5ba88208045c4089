"""ResNet-50 from JPEG shards, against a tuned DataLoader on all cores."""

import io
import itertools
import os
import tarfile
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset
from torchvision.io import decode_jpeg
from torchvision.transforms import v2

from benchmarks.gpu.product import read_clock, run_backlog, write_config

CLASS_COUNT, SHARD_ROWS = 10, 512
EXAMPLE = Path(__file__).parents[2] / "examples/image_model.py"


def encode_image(seed: int) -> bytes:
    """As large as a typical ImageNet photograph: 500 by 375 pixels, and about 100 kB."""
    noise = np.random.default_rng(seed).integers(256, size=(100, 130, 3), dtype=np.uint8)
    image = Image.fromarray(noise).resize((500, 375), Image.Resampling.BILINEAR)
    image.save(file := io.BytesIO(), "JPEG", quality=88)
    return file.getvalue()


def write_shards(directory: Path, shard_count: int, images: list[bytes]) -> None:
    for shard in range(shard_count):
        with tarfile.open(directory / f"{shard:05}.tar", "w") as archive:
            for row in np.random.default_rng(shard).permutation(len(images)):
                for extension, data in (
                    ("jpg", images[row]),
                    ("cls", b"c%d" % (row % CLASS_COUNT)),
                ):
                    member = tarfile.TarInfo(f"{shard:05}-{row:05}.{extension}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))


def compare(options: Namespace, directory: Path) -> None:
    size, batch_size, shard_count = (32, 16, 2) if options.tiny else (224, 128, 64)
    shard_count = max(int(shard_count * options.scale), 2)
    shape = {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]} if options.tiny else {}
    network_config = transformers.ResNetConfig(num_labels=CLASS_COUNT, **shape)
    transformers.ResNetModel(network_config).save_pretrained(directory / "base")
    model_options = {"base": str(directory / "base"), "size": size}
    sections = {
        "label": {"column": "cls", "task": "multiclass"},
        "features": {"images": ["jpg"], "max_bytes": 1 << 18},
        "model": {"custom": {"use": f"{EXAMPLE}:ImageClassifier", "options": model_options}},
        "training": {"batch_size": batch_size, "learning_rate": 0.0005},
    }
    config_path = write_config(directory, sections)
    images = [encode_image(seed) for seed in range(64 if options.tiny else SHARD_ROWS)]
    write_shards(directory / "history", max(shard_count // 8, 1), images)
    write_shards(directory / "stream", shard_count, images)
    result = run_backlog(config_path)
    if not options.peers:
        return result.print_summary("ResNet-50", "DataLoader", None)
    loader = DataLoader(
        ShardDataset(directory / "stream", size),
        batch_size,
        shuffle=True,
        num_workers=os.cpu_count(),
        pin_memory=options.device == "cuda",
        multiprocessing_context="fork",
    )
    result.print_summary("ResNet-50", "DataLoader", train(network_config, loader, options.device))
    batch = [tensor.to(options.device) for tensor in next(iter(loader))]
    limit = train(network_config, itertools.repeat(batch, min(len(loader), 64)), options.device)
    print(f"  no loading: {limit:,.0f} rows/s; we reach {result.rows_per_second / limit:.0%} of it")


class ShardDataset(Dataset):
    """Reads each image from its offset in a shard, and decodes it with libjpeg-turbo."""

    def __init__(self, directory: Path, size: int) -> None:
        self.transform, self.items = v2.Compose([v2.Resize(size), v2.CenterCrop(size)]), []
        for path in sorted(directory.iterdir()):
            with tarfile.open(path) as archive:
                for image, label in itertools.batched(archive, 2):
                    label_index = int(archive.extractfile(label).read()[1:])
                    self.items.append((path, image.offset_data, image.size, label_index))

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int):
        path, offset, size, label = self.items[index]
        data = torch.from_numpy(np.fromfile(path, np.uint8, size, offset=offset))
        return self.transform(decode_jpeg(data)), label


def train(network_config, batches: Iterable, device: str) -> float:
    """Rows a second after the first three batches."""
    torch.backends.cudnn.benchmark = True
    model = transformers.ResNetForImageClassification(network_config)
    model.to(device, memory_format=torch.channels_last)
    optimizer, row_count = torch.optim.Adam(model.parameters(), 0.0005, fused=True), 0
    for step, (pixels, labels) in enumerate(batches):
        if step == 3:
            start, row_count = read_clock(), 0
        pixels = pixels.to(device, non_blocking=True).contiguous(memory_format=torch.channels_last)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            logits = model((pixels / 255 - 0.45) / 0.225).logits
        functional.cross_entropy(logits.float(), labels.to(device, non_blocking=True)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        row_count += len(labels)
    return row_count / (read_clock() - start)
