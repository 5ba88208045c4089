"""Write WebDataset shards of drawn shapes: python examples/make_shards.py DIRECTORY [SHARDS]"""

import io
import random
import sys
import tarfile
from pathlib import Path

from PIL import Image, ImageDraw

SHAPES = {"triangle": 3, "square": 4, "disc": 32}


def picture(shape: str, chance: random.Random) -> bytes:
    image = Image.new("RGB", (96, 96), tuple(chance.choices(range(100), k=3)))
    circle = (chance.randint(36, 60), chance.randint(36, 60), chance.randint(22, 34))
    colour = tuple(chance.choices(range(140, 256), k=3))
    ImageDraw.Draw(image).regular_polygon(circle, SHAPES[shape], chance.randrange(360), colour)
    image.save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def write_shards(directory: Path, shards: int = 4, images: int = 128) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    chance = random.Random(0)
    for shard in range(shards):
        with tarfile.open(directory / f"{shard:05}.tar", "w") as archive:
            for number in range(shard * images, (shard + 1) * images):
                shape = chance.choice(list(SHAPES))
                for extension, data in (("jpg", picture(shape, chance)), ("cls", shape.encode())):
                    member = tarfile.TarInfo(f"{number:08}.{extension}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))


if __name__ == "__main__":
    write_shards(Path(sys.argv[1]), *map(int, sys.argv[2:]))
