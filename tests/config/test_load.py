import pytest

from cl_runtime.config.load import load_config
from cl_runtime.errors import ConfigError

VALID_YAML = "name: m\ndata: {history: h.csv}\nlabel: {column: y}\nfeatures: {numeric: [a]}\n"


def test_relative_paths_resolve_against_the_config_directory(tmp_path):
    (tmp_path / "m.yaml").write_text(VALID_YAML + "triggers: {max_wait: 2m}")
    config = load_config(tmp_path / "m.yaml")
    assert (config.data.history, config.store) == (f"{tmp_path}/h.csv", f"{tmp_path}/cl-store")
    assert config.triggers.max_wait == 120


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VALID_YAML + "trainig: {}", "unknown key trainig .did you mean training"),
        (VALID_YAML.replace("[a]", "[a], live: {half_lifes: [1]}"), "did you mean half_lives"),
        (VALID_YAML.replace("[a]", "a"), "features.numeric: expected a list"),
        (VALID_YAML.replace("[a]", "[y]"), "'y' is unknown at prediction time"),
        (VALID_YAML.replace("{column: y}", "y"), "label: expected a section"),
        (VALID_YAML.replace("name: m", "name: ../m"), "name: "),
        (VALID_YAML.replace("name: m", ""), "name is missing"),
        (VALID_YAML + "name: n", "line 5 repeats the key name"),
        (VALID_YAML + "triggers: {max_wait: soon}", "not a duration"),
        ("name: [", "not valid YAML"),
        ("", "expected the keys"),
    ],
)
def test_an_invalid_config_raises_a_one_line_error(tmp_path, text, message):
    (tmp_path / "m.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message) as caught:
        load_config(tmp_path / "m.yaml")
    assert "\n" not in str(caught.value)
