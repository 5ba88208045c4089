"""The JSON Schema of a config file."""

from collections.abc import Iterator
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from cl_runtime.config.base import ConfigSection
from cl_runtime.config.model import ModelConfig
from cl_runtime.tasks import list_task_names

_DURATION_SCHEMA = {"type": "string", "pattern": r"^\d+(\.\d+)?\s?(ms|[smhdw])$"}
_SHORTHANDS: list[tuple[Any, JsonSchemaValue]] = [
    ("1h", _DURATION_SCHEMA),
    (True, {"type": "boolean"}),
]


class _InputSchemaGenerator(GenerateJsonSchema):
    """Generates the schema of the input, including shorthands such as `1h` for a duration."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def encode_default(self, default: Any) -> Any:
        """A section's keys have their own defaults."""
        return {} if isinstance(default, ConfigSection) else super().encode_default(default)

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        json_schema = super().model_schema(schema)
        if schema["cls"].__name__ == "Plugin":
            return {"anyOf": [json_schema["properties"]["use"], json_schema]}
        return json_schema

    def str_schema(self, schema: Any) -> JsonSchemaValue:
        """Also allow numbers: YAML parses a column name such as 2024 as one."""
        json_schema = super().str_schema(schema)
        return json_schema | {"type": ["string", "number"]}

    def function_before_schema(self, schema: Any) -> JsonSchemaValue:
        json_schema = super().function_before_schema(schema)
        shorthands = list(_list_shorthand_schemas(schema["function"]["function"]))
        return {"anyOf": [json_schema, *shorthands]} if shorthands else json_schema


def _list_shorthand_schemas(convert: Any) -> Iterator[JsonSchemaValue]:
    for example, shorthand in _SHORTHANDS:
        try:
            if convert(example) != example:
                yield shorthand
        except (TypeError, ValueError):
            continue


def schema() -> dict[str, Any]:
    """The config's JSON Schema, for editors."""
    json_schema = ModelConfig.model_json_schema(schema_generator=_InputSchemaGenerator)
    json_schema["$defs"]["LabelConfig"]["properties"]["task"].update(
        enum=list_task_names(), type="string"
    )
    for section in json_schema, *json_schema["$defs"].values():
        for key, field in list(section.get("properties", {}).items()):
            if field.get("description", "").startswith("Set by the runtime"):
                del section["properties"][key]
    dialect = _InputSchemaGenerator.schema_dialect
    return {"$schema": dialect} | json_schema | {"title": "A cl-runtime model"}
