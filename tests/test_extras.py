import json
import sys
from types import SimpleNamespace

import pytest

from cl_runtime import extras
from cl_runtime.data.clean import clean_records
from cl_runtime.errors import ConfigError
from tests.support.ledgers import make_config


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        (None, "pip install '.[text]' in a clone of the repository"),
        ({"url": "file:///src", "dir_info": {}}, "pip install 'cl-runtime[text] @ file:///src'"),
        (
            {"url": "file:///src", "dir_info": {"editable": True}},
            "pip install -e 'cl-runtime[text] @ file:///src'",
        ),
        (
            {"url": "https://example.com/r.git", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
            "pip install 'cl-runtime[text] @ git+https://example.com/r.git@abc'",
        ),
    ],
)
def test_install_hint_never_resolves_the_name_on_pypi(origin, expected, monkeypatch):
    distribution = SimpleNamespace(read_text=lambda name: origin and json.dumps(origin))
    monkeypatch.setattr(extras.metadata, "distribution", lambda name: distribution)
    assert extras.format_install_command("text") == expected


def test_install_hint_without_metadata_names_the_requirements_file(monkeypatch):
    monkeypatch.setattr(extras.metadata.Distribution, "discover", lambda **kwargs: iter(()))
    assert extras.format_install_command("text").startswith("pip install -r requirements.txt")


def test_image_features_without_pillow_name_the_extra(tmp_path, monkeypatch):
    custom = {"use": "net.py:Net", "code": ""}
    config = make_config(tmp_path, features={"images": ["photo"]}, model={"custom": custom})
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(ConfigError, match=r"features\.images needs the images extra: pip install"):
        clean_records([{}], config)
