"""Write a first config from a sample of the data."""

import os
import re
import unicodedata
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

from cl_runtime.commands.init.column_roles import ColumnRoles
from cl_runtime.config.load import parse_config
from cl_runtime.config.sections.features import FeaturesConfig
from cl_runtime.data.sources.sample import SourceSample
from cl_runtime.errors import ConfigError

_COMMENTS = {
    "history": "the first fit, and what `backtest` replays",
    "event_time": "when the prediction is made",
    "label_time": "when the label becomes known",
    "task": "binary, multiclass or regression",
    "positive": "the value whose probability is predicted",
    "text": "read by a pretrained encoder, which is downloaded",
    "live": "recent labels and counts, overall and for each key",
}


class ConfigDraft(BaseModel):
    """The result of `init`."""

    path: Path | None
    """The file written, or None without `out`."""
    text: str
    config: dict[str, Any]
    sampled: int
    """The number of sampled rows."""
    left_out: dict[str, str]
    """The excluded columns, each with the reason."""


def init(
    data: str | Path,
    label: str,
    out: str | Path | None = None,
    *,
    force: bool = False,
    task: str | None = None,
    positive: str | None = None,
    time_format: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    schema_registry: str | None = None,
) -> ConfigDraft:
    """Sample a file, directory, s3:// prefix or topic, and draft a config that predicts `label`.

    It is written to `out`: a file, or a directory in which it is named after the data.
    """
    name, key = (
        _derive_model_name(data := str(data)),
        "stream" if data.startswith("kafka://") else "history",
    )
    path = Path(out) if out is not None else None
    path = path / f"{name}.yaml" if path and os.path.isdir(path) else path
    if path and os.path.lexists(path) and not force:
        raise ConfigError(f"{path} exists: choose another --out, or add --force to replace it")
    options = {"decimal": decimal, "encoding": encoding, "schema_registry": schema_registry}
    data_section = {key: data} | {key: value for key, value in options.items() if value}
    sections = {"name": name, "data": data_section, "features": {"numeric": ["\0"]}}
    sections["label"] = {"column": label, "task": task or "binary", "positive": positive}
    sample = SourceSample(parse_config(sections, Path.cwd()).data, label)
    if path and str(path.resolve()) == sample.location:
        raise ConfigError(f"{path} is the data itself")
    roles, directory = (
        ColumnRoles(sample, task, positive, time_format),
        Path(path or "x").resolve().parent,
    )

    data_section[key] = sample.location
    if "://" not in data and not Path(data).expanduser().is_absolute():
        data_section[key] = os.path.relpath(sample.location, directory)
    inferred = {key: roles.data.get(key) for key in ("id", "event_time", "label_time", *roles.data)}
    config = {
        "name": name,
        "data": data_section | {key: value for key, value in inferred.items() if value},
        "label": roles.label.model_dump(exclude_none=True),
        "features": {
            k: roles.features[k] for k in FeaturesConfig.model_fields if k in roles.features
        },
    }
    text = _render_config(config, roles)
    parse_config(yaml.safe_load(text), directory)
    try:
        if path:
            with path.open("w" if force else "x", encoding="utf-8") as file:
                file.write(text)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    return ConfigDraft(
        path=path, text=text, config=config, sampled=roles.row_count, left_out=roles.excluded
    )


def _derive_model_name(location: str) -> str:
    """
    >>> _derive_model_name("data/Café sales.csv.gz"), _derive_model_name("s3://bucket/events/*.parquet")
    ('Cafe-sales', 'events')
    """
    stem = Path(re.split(r"[*?]", location)[0]).name.partition(".")[0]
    ascii_stem = unicodedata.normalize("NFKD", stem).encode("ascii", "ignore").decode()
    return re.sub(r"[^\w-]+", "-", ascii_stem).strip("-_")[:60] or "model"


def _render_config(config: dict[str, Any], roles: ColumnRoles) -> str:
    lines, data = [f"# Drafted from a sample of {roles.row_count:,} rows."], config["data"]
    for section, keys in config.items():
        if not isinstance(keys, dict):
            lines.append(f"{section}: {_format_flow_yaml(keys)}")
            continue
        lines += ["", f"{section}:"]
        for key, value in keys.items():
            line, comment = f"  {key}: {_format_flow_yaml(value)}", f"  # {_COMMENTS.get(key)}"
            commented = [comment, line] if len(line + comment) > 88 else [line + comment]
            lines += commented if key in _COMMENTS else [line]
        if keys is data and "event_time" not in data:
            lines.append("  # With no event_time, the order of the rows is time.")
        if keys is data and "label_time" not in data:
            lines.append("  # With no label_time, a label counts as known right after its row.")
        if keys is data and "weight" in map(str.lower, roles.features.get("numeric", ())):
            lines.append(
                "  # If the weight column says how much a row counts, move it to data.weight."
            )
        if keys is data and "stream" not in data:
            lines.append(
                "  # With no stream (a directory or topic), it learns from feedback over HTTP."
            )
    if roles.excluded:
        lines += ["", "# Left out:"]
        lines += [
            f"#   {_format_flow_yaml(name)} {reason}" for name, reason in roles.excluded.items()
        ]
    return "\n".join(lines) + "\n"


def _format_flow_yaml(value: Any) -> str:
    """Format `value` as single-line YAML, which is also safe in a comment.

    >>> _format_flow_yaml({"by": ["a", "no", "x: y"]})
    '{by: [a, "no", "x: y"]}'
    """
    if isinstance(value, dict):
        return (
            "{"
            + ", ".join(f"{_format_flow_yaml(k)}: {_format_flow_yaml(v)}" for k, v in value.items())
            + "}"
        )
    if isinstance(value, list):
        return f"[{', '.join(map(_format_flow_yaml, value))}]"
    text = str(value)
    if re.fullmatch(r"[A-Za-z_/][\w./-]*|\d+[a-z]?", text) and yaml.safe_load(text) == value:
        return text
    return str(yaml.safe_dump(value, default_style='"', allow_unicode=True, width=1 << 30)).strip()
