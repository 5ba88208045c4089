"""Load a config file, and format its validation errors."""

import difflib
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from cl_runtime.config.model import ModelConfig
from cl_runtime.errors import ConfigError

ConfigLike = ModelConfig | str | Path | dict[str, Any]


def load_config(config: ConfigLike) -> ModelConfig:
    """Load and validate a YAML file or a dict.

    Relative paths are resolved against the file's directory, or for a dict the working directory.
    FILE#VALUE selects the model of the segment VALUE.
    """
    from cl_runtime.tasks import check_task_settings

    loaded = read_config(config)
    try:
        check_task_settings(loaded)
    except ValueError as error:
        prefix = f"{config}: " if isinstance(config, str | Path) else ""
        raise ConfigError(f"{prefix}{error}") from None
    return loaded


def read_config(config: ConfigLike) -> ModelConfig:
    """`load_config` without task validation, whose imports take a third of `status`'s time."""
    if isinstance(config, ModelConfig):
        return config
    if isinstance(config, dict):
        return _validate_section(ModelConfig, config, Path.cwd())
    file_name, _, value = Path(config).name.partition("#")
    if not value or Path(config).exists():
        return load_section(ModelConfig, config)
    fallback_config = load_section(ModelConfig, Path(config).parent / file_name)
    if not fallback_config.is_segment_fallback:
        raise ConfigError(f"{config}: {fallback_config.name} has no `segment` section")
    return fallback_config.make_segment_config(value)


def load_section[Section: BaseModel](section: type[Section], file: str | Path) -> Section:
    path = Path(file)
    if not isinstance(content := read_yaml(path), dict):
        required_keys = [key for key, field in section.model_fields.items() if field.is_required()]
        *first_keys, last_key = required_keys or section.model_fields
        raise ConfigError(f"{path}: expected the keys {', '.join(first_keys)} and {last_key}")
    try:
        return _validate_section(section, content, path.resolve().parent)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def parse_config(content: dict[str, Any], directory: Path) -> ModelConfig:
    return load_config(_validate_section(ModelConfig, content, directory))


def _validate_section[Section: BaseModel](
    section: type[Section], content: dict[str, Any], directory: Path
) -> Section:
    try:
        return section.model_validate(content, context={"directory": directory})
    except ValidationError as error:
        raise ConfigError("; ".join(_format_error(e, section) for e in error.errors())) from None


def read_yaml(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return yaml.load(file, _UniqueKeyLoader)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None


class _UniqueKeyLoader(yaml.SafeLoader):
    """Rejects a duplicate key, for which PyYAML would silently keep the last value."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats the key {key.value}")
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _format_error(error: ErrorDetails, root_section: type[BaseModel] = ModelConfig) -> str:
    key_path = ".".join(map(str, error["loc"]))
    if error["type"] == "missing":
        return f"{key_path} is missing"
    if error["type"] == "extra_forbidden":
        valid_keys = _list_valid_keys(error["loc"][:-1], root_section)
        suggestions = difflib.get_close_matches(str(error["loc"][-1]).lower(), valid_keys, n=1)
        if suggestions:
            return f"unknown key {key_path} (did you mean {suggestions[0]}?)"
        return f"unknown key {key_path} (the keys here are {', '.join(valid_keys)})"
    message = error["msg"].removeprefix("Value error, ")
    if error["type"] == "model_type":
        valid_keys = _list_valid_keys(error["loc"], root_section)
        message = f"expected a section with the keys {', '.join(valid_keys)}"
    elif key_path == "name" and error["type"] == "string_pattern_mismatch":
        message = "use up to 100 letters, digits, _ and -, starting with a letter or digit"
    elif error["type"] == "tuple_type":
        message = "expected a list, such as [a, b]"
    return f"{key_path}: {message}" if key_path else message


def _list_valid_keys(location: tuple[int | str, ...], section: type[BaseModel]) -> list[str]:
    for key in location:
        if field := section.model_fields.get(str(key)):
            options: tuple[Any, ...] = (field.annotation, *get_args(field.annotation))
            section = next((o for o in options if hasattr(o, "model_fields")), section)
    return list(section.model_fields)
