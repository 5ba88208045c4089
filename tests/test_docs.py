"""The manual's configs, commands, links and tutorial are tried against the real thing."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

import httpx
import jsonschema
import pytest
import typer
import yaml
from markdown_it import MarkdownIt

import cl_runtime as cl
from cl_runtime.cli.main import app
from cl_runtime.config.fleet import FLEET_FILE, FleetConfig
from cl_runtime.config.load import parse_config
from tests.support.servers import find_free_port
from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
CONFIGS = sorted(ROOT.glob("configs/**/*.yaml"))
SCHEMA = jsonschema.Draft202012Validator(cl.schema())
BASES = [
    {
        "name": "m",
        "data": {"history": "rows.csv", "event_time": "t", **stream},
        "label": {"column": "y"},
        "features": {"numeric": ["x"]},
    }
    for stream in ({}, {"stream": "events"})
]


def each(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.name)


def tokens(text):
    for token in MarkdownIt().enable("table").parse(text):
        yield from token.children or [token]


def blocks(text, *languages):
    return [t for t in tokens(text) if t.type == "fence" and t.info in languages]


def validate(content, name, folder):
    """A fragment must fit into a model with a stream, or into one without."""
    if name == FLEET_FILE:
        return FleetConfig.model_validate(content)
    whole, errors = BASES[0].keys() <= content.keys(), []
    for base in [{}] if whole else BASES:
        config = content | {
            key: value | content.get(key, {}) if isinstance(value, dict) else value
            for key, value in base.items()
        }
        try:
            parse_config(config, folder)
            return SCHEMA.validate(config)
        except cl.ClError as error:
            errors.append(error)
    pytest.fail(f"{errors[0]} in {content}")


@each(CONFIGS)
def test_example_configs(path):
    content = yaml.safe_load(path.read_text())
    assert path.name == FLEET_FILE or BASES[0].keys() <= content.keys()
    validate(content, path.name, path.parent)


@each(PAGES)
def test_configs_on_the_page(path):
    """A block that is not a model's config names its file in its first line."""
    for block in blocks(path.read_text(), "yaml"):
        named = re.match(r"# \S*?([\w.-]+\.yaml)", block.content)
        content, name = yaml.safe_load(block.content), named and named[1]
        if name in (None, FLEET_FILE) or BASES[0].keys() & content.keys():
            validate(content, name, ROOT / "configs")


def commands(path):
    """Whole lines of a block are parsed in full. Code within a sentence may be only a part."""
    for token in tokens(path.read_text()):
        whole = token.type == "fence"
        if token.type == "code_inline" or (whole and token.info in ("sh", "bash", "console")):
            text = token.content.replace("\\\n", " ")
            for line in re.findall(r"(?m)(?:^|[ /])cl-runtime +([^|>&;\n]+)", text):
                yield shlex.split(line, comments=True), whole


@each(PAGES)
def test_commands_on_the_page(path):
    for words, whole in commands(path):
        command = typer.main.get_command(app)
        while words and words[0] in getattr(command, "commands", ()):
            command = command.commands[words.pop(0)]
        if "--help" in words or (words and words[0] == "COMMAND"):
            continue
        assert not hasattr(command, "commands") or command.invoke_without_command, words
        options = {name for p in command.params for name in (*p.opts, *p.secondary_opts)}
        assert set(re.findall(r"(?<![\w-])--[\w-]+", " ".join(words))) <= options, command.name
        if whole and not any("[" in word or "..." in word for word in words):
            command.make_context(command.name, words)


def anchors(path):
    found = MarkdownIt().parse(path.read_text())
    titles = (found[i + 1].content for i, token in enumerate(found) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@each(PAGES)
def test_links_on_the_page(path):
    for token in tokens(path.read_text()):
        link = unquote(token.attrGet("href") or token.attrGet("src") or "")
        if link and ":" not in link:
            name, _, anchor = link.partition("#")
            target = path.parent / name if name else path
            assert target.exists(), link
            assert not anchor or anchor in anchors(target), link


def test_the_published_schema_is_current():
    published = json.loads((ROOT / "docs/config.schema.json").read_text())
    assert published == cl.schema(), "run `make schema`"


@pytest.mark.parametrize(
    "change", [{"feedback": {"window": "soon"}}, {"gate": {"seat": 3}}, {"label": {}}]
)
def test_the_schema_refuses_mistakes(change):
    assert SCHEMA.is_valid(BASES[0] | {"feedback": {"window": "1h"}, "triggers": {"drift": True}})
    assert not SCHEMA.is_valid(BASES[0] | change)


OFFLINE, SERVING = (ROOT / "docs/tutorial.md").read_text().split("## 6. ")
ENVIRONMENT = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "no_proxy": "*"}


def run(code, language, folder):
    command = [sys.executable, "-c"] if language == "python" else ["bash", "-ec"]
    options = {"cwd": folder, "env": os.environ | ENVIRONMENT, "capture_output": True, "text": True}
    result = subprocess.run([*command, code], **options)
    assert result.returncode == 0, code + result.stdout + result.stderr
    return result.stdout


def test_the_tutorial_up_to_serving(tmp_path):
    printed = [run(b.content, b.info, tmp_path) for b in blocks(OFFLINE, "python", "sh")]
    assert (tmp_path / "orders.yaml").read_text() == blocks(OFFLINE, "yaml")[0].content
    assert float(re.search(r"'auc': ([\d.]+)", printed[-1])[1]) > 0.75
    assert not (tmp_path / "cl-store").exists()


@pytest.mark.ray
def test_the_tutorial_serves(tmp_path):
    for block in blocks(OFFLINE, "python", "sh")[:2]:
        run(block.content, block.info, tmp_path)
    port, (server, client) = str(find_free_port()), blocks(SERVING, "sh")
    command = [*shlex.split(server.content), "--port", port]

    def ready():
        assert process.poll() is None
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/v2/health/ready", trust_env=False).is_success

    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | ENVIRONMENT) as process:
        try:
            wait_until(ready)
            printed = run(client.content.replace("8000", port), "sh", tmp_path)
        finally:
            process.send_signal(signal.SIGINT)
    assert '"id":"B1"' in printed and '"accepted":1' in printed and "version 1" in printed
