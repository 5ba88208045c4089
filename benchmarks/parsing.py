"""CPU time to parse and clean one block of CSV or JSON, beside general-purpose parsers.

python -m benchmarks.parsing
"""

import csv
import io
import json
import math
import random
import time
from collections.abc import Callable
from functools import partial

import orjson

from cl_runtime.config.model import ModelConfig
from cl_runtime.data.clean import clean_records
from cl_runtime.data.formats.csv import CsvFormat
from cl_runtime.data.formats.jsonl import JsonLinesFormat

ROW_COUNT = 10_000
NUMERIC, CATEGORICAL = [f"x{i}" for i in range(8)], [f"c{i}" for i in range(4)]


def measure_rows_per_second(cases: dict[str, Callable[[], object]]) -> dict[str, float]:
    """From each case's lowest CPU time in 15 passes, interleaved so that load affects all alike."""
    seconds = dict.fromkeys(cases, math.inf)
    for name, parse in list(cases.items()) * 15:
        start = time.process_time()
        parse()
        seconds[name] = min(seconds[name], time.process_time() - start)
    return {name: ROW_COUNT / lowest for name, lowest in seconds.items()}


def main() -> None:
    features = {"numeric": NUMERIC, "categorical": CATEGORICAL}
    config = ModelConfig.model_validate(
        {"name": "m", "data": {"history": "h"}, "label": {"column": "y"}, "features": features}
    )
    generator = random.Random(0)
    records = [
        {name: round(generator.gauss(), 4) for name in NUMERIC}
        | {name: f"v{generator.randrange(100)}" for name in CATEGORICAL}
        | {"y": generator.randrange(2)}
        for _ in range(ROW_COUNT)
    ]
    header = ",".join(records[0]) + "\n"
    text = "".join(",".join(map(str, record.values())) + "\n" for record in records)
    quoted = "".join(",".join(f'"{v}"' for v in record.values()) + "\n" for record in records)
    lines = [json.dumps(record).encode() for record in records]
    parse_csv = CsvFormat((header + text).encode(), "rows.csv", config).parse
    parse_json = JsonLinesFormat(lines[0], "rows.jsonl", config).parse
    cases: dict[str, Callable[[], object]] = {
        "CSV": partial(parse_csv, text.encode()),
        "CSV, one malformed record": partial(parse_csv, f"{text}1,2\n".encode()),
        "CSV, trailing delimiters": partial(parse_csv, text.replace("\n", ",\n").encode()),
        "CSV, quoted": partial(parse_csv, quoted.encode()),
        "CSV, quoted, one malformed record": partial(parse_csv, f"{quoted}1,2\n".encode()),
        "CSV, csv.DictReader": lambda: clean_records(
            list(csv.DictReader(io.StringIO(header + text))), config
        ),
        "JSON": partial(parse_json, b"\n".join(lines)),
        "JSON, one malformed record": partial(parse_json, b"\n".join([*lines, b"{"])),
        "JSON, json.loads": lambda: clean_records(list(map(json.loads, lines)), config),
        "JSON, orjson.loads": lambda: clean_records(list(map(orjson.loads, lines)), config),
    }
    for name, speed in measure_rows_per_second(cases).items():
        print(f"{name:<36}{speed:>12,.0f} rows per CPU second")


if __name__ == "__main__":
    main()
