"""Networks and tokenizers from Hugging Face, pinned to the revision that was first seen."""

import copy
import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from xxhash import xxh3_128

from cl_runtime.errors import ConfigError, CorruptError, UnavailableError
from cl_runtime.extras import make_missing_extra_error
from cl_runtime.learning.pins import current_build, pinned

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
try:
    import transformers
    from tokenizers import Tokenizer
except ImportError:
    raise make_missing_extra_error("a pretrained model", "text") from None

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
_load_lock = threading.RLock()


def pretrained(name: str, revision: str = "main", *, frozen: bool = False) -> Any:
    """In a model's constructor: the `AutoModel` of a Hugging Face name or a directory.

    Frozen weights stay out of checkpoints, and all versions in a process share them.
    """
    build = current_build.get()
    with _translate_load_errors(name), torch.random.fork_rng(devices=[]):
        commit = resolve_commit(name, revision)
        text = pinned(f"{name}/config", lambda: _fetch_config(name, commit))
        if build.preprocess_only or (build.saved and not frozen):
            config = transformers.AutoConfig.for_model(**json.loads(text))
            network = transformers.AutoModel.from_config(config, dtype=torch.float32)
        else:
            network = (
                _load_shared_network(name, commit, build.device)
                if frozen
                else _load_network(name, commit)
            )
    if not frozen:
        return network.train()
    for parameter in network.requires_grad_(False).parameters():
        parameter.in_base = True
    return copy.deepcopy(network, {id(p): p for p in network.parameters()}).train()


def load_tokenizer(name: str, revision: str, max_tokens: int) -> Tokenizer:
    """In a model's constructor: a tokenizer that truncates and does not pad."""

    def fetch() -> bytes:
        loaded = transformers.AutoTokenizer.from_pretrained(name, revision=commit)
        return str(loaded.backend_tokenizer.to_str()).encode()

    with _translate_load_errors(name):
        commit = resolve_commit(name, revision)
        return _parse_tokenizer(pinned(f"{name}/tokenizer", fetch), max_tokens)


def resolve_commit(name: str, revision: str) -> str:
    """The pinned commit; for a directory, the checksum of its weights."""

    def resolve() -> bytes:
        if Path(name).is_dir():
            return _compute_checksum(name).encode()
        path = transformers.utils.cached_file(name, "config.json", revision=revision)
        return Path(str(path)).parent.name.encode()

    return pinned(f"{name}/revision", resolve).decode()


@contextmanager
def _translate_load_errors(name: str) -> Iterator[None]:
    with _load_lock:
        try:
            yield
        except (OSError, ValueError) as error:
            # A name that a saved version loaded before is probably unreachable, not misspelled.
            error_type = UnavailableError if current_build.get().saved else ConfigError
            raise error_type(f"cannot load {name}: {' '.join(str(error).split())}") from None


def _fetch_config(name: str, commit: str) -> bytes:
    config = transformers.AutoConfig.from_pretrained(name, revision=commit, trust_remote_code=False)
    return config.to_json_string(use_diff=False).encode()


def _load_network(name: str, commit: str) -> Any:
    if Path(name).is_dir() and _compute_checksum(name) != commit:
        raise CorruptError(f"the weights in {name} are not those that this version was trained on")
    return transformers.AutoModel.from_pretrained(
        name, revision=commit, dtype=torch.float32, use_safetensors=True, trust_remote_code=False
    )


@lru_cache(2)
def _load_shared_network(name: str, commit: str, device: str) -> Any:
    return _load_network(name, commit).to(device)


@lru_cache(4)
def _parse_tokenizer(definition: bytes, max_tokens: int) -> Tokenizer:
    parsed = Tokenizer.from_buffer(definition)
    parsed.no_padding()
    parsed.enable_truncation(max_tokens)
    return parsed


def _compute_checksum(directory: str) -> str:
    digest = xxh3_128()
    for path in sorted(Path(directory).glob("*.safetensors")):
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                digest.update(block)
    return digest.hexdigest()
