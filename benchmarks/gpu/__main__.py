"""Training and serving through `cl-runtime run` on one GPU, beside peers that do the same work.

    python -m benchmarks.gpu --banking77 banking77.csv.gz [--only NAME ...] [--tiny]

Weights are random, in the shapes of the named models, so only MiniLM's tokenizer is downloaded.
Each peer has the same batch size and precision. `--tiny` checks the benchmark itself on a CPU.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import torch

from benchmarks.gpu import images, serving, table, text

CASES = {
    "minilm": partial(text.compare, "MiniLM"),
    "bert": partial(text.compare, "BERT-base"),
    "resnet": images.compare,
    "table": table.compare,
    "predict": serving.compare,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--banking77", type=Path, required=True, help="CSV: text, category")
    parser.add_argument("--tokenizer", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--scale", type=float, default=1, help="of each backlog's size")
    parser.add_argument("--no-peers", dest="peers", action="store_false")
    parser.add_argument("--tiny", action="store_true", help="use tiny models and backlogs")
    options = parser.parse_args()
    options.device = "cuda" if torch.cuda.is_available() else "cpu"
    device_name = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    print(f"{device_name}, torch {torch.__version__}")
    for name in options.only:
        with tempfile.TemporaryDirectory() as directory:
            CASES[name](options, Path(directory))
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
