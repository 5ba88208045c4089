"""Short streams, cut from a long one: python -m benchmarks.slices CONFIG ROWS STRIDE

Each slice is ROWS rows from the middle of a stride. It is compared as in peers.py, with the best
Vowpal Wabbit for that slice, given our live features.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import geometric_mean, mean

import pandas as pd

from benchmarks.peers import LoadedHistory, loss, ours, peers
from cl_runtime.config.load import load_config


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", help="whose history is one CSV file")
    parser.add_argument("rows", type=int)
    parser.add_argument("stride", type=int)
    parser.add_argument("--seeds", type=int, default=5)
    options, ratios = parser.parse_args(), []
    config = load_config(options.config)
    whole = pd.read_csv(config.data.history, dtype=str)
    for start in range(options.stride // 2, len(whole) - options.rows + 1, options.stride):
        with tempfile.TemporaryDirectory() as directory:
            whole[start : start + options.rows].to_csv(path := f"{directory}/rows.csv", index=False)
            data = config.data.model_copy(update={"history": path})
            cut = config.model_copy(update={"data": data})
            history = LoadedHistory(cut)
            own = mean(loss(ours(history, seed)) for seed in range(options.seeds))
            _, setting, [best] = next(peers(history, True, 1, Path(directory)))
        ratios.append(own / loss(best))
        print(f"from row {start:,}: {own:.4g} against {loss(best):.4g}  [{setting}]", flush=True)
    print(f"our loss is {geometric_mean(ratios):.3f} of theirs")


if __name__ == "__main__":
    main()
