"""Write two streams for peers.py whose linear rule turns: python benchmarks/turning.py DIRECTORY

Each has 20,000 rows of 8 numbers. In `abrupt` the rule is drawn anew every 5,000 rows. In
`gradual` it turns by a right angle in about 6,000.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import yaml

if __name__ == "__main__":
    (directory := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    random, places = np.random.default_rng(1), np.arange(20_000)
    rules, angles = random.normal(size=(4, 8)), places[:, None] / 4000
    turning = np.cos(angles) * rules[0] + np.sin(angles) * rules[1]
    for name, rule in (("abrupt", rules[places // 5000]), ("gradual", turning)):
        rows = pd.DataFrame(random.normal(size=rule.shape)).add_prefix("x")
        label = (rows * rule).sum(axis=1) + random.logistic(size=len(rows)) > 0
        rows.assign(y=label).to_csv(directory / f"{name}.csv", index=False)
        features = {"numeric": list(rows), "live": {"half_lives": [1, 30, 1000]}}
        config = {"name": name, "data": {"history": f"{name}.csv"}, "label": {"column": "y"}}
        (directory / f"{name}.yaml").write_text(yaml.safe_dump(config | {"features": features}))
