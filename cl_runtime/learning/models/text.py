"""The built-in model for text."""

from itertools import chain

import numpy as np
import torch
from torch import Tensor

from cl_runtime.config.model import ModelConfig
from cl_runtime.errors import ConfigError
from cl_runtime.features.examples import Examples
from cl_runtime.learning.model import Head, Inputs, Model
from cl_runtime.learning.models import output_cache
from cl_runtime.learning.models.tabular import TabularModel
from cl_runtime.learning.pins import current_build
from cl_runtime.learning.pretrained import load_tokenizer, pretrained, resolve_commit

_LEARNING_RATES = {"lora": 1e-3, "full": 5e-5}
_TYPES_WITH_4D_MASK = ("bert", "distilbert", "roberta", "xlm-roberta")
"""These accept a 4D attention mask, which avoids a GPU synchronization in Python."""


class TextModel(Model):
    """The mean of a pretrained encoder's token vectors, into a linear layer.

    Other features go through the tabular model, and the two outputs are added.
    """

    def __init__(self, config: ModelConfig, number_count: int) -> None:
        super().__init__(config)
        assert config.model.encoder
        self._settings = settings = config.model.encoder
        self.encoder = pretrained(settings.name, settings.revision, frozen=settings.tune != "full")
        architecture = self.encoder.config
        limit = getattr(architecture, "max_position_embeddings", settings.max_tokens)
        if settings.max_tokens > limit:
            raise ConfigError(f"model.encoder.max_tokens exceeds {settings.name}'s limit, {limit}")
        if hasattr(self.encoder, "pooler"):
            self.encoder.pooler = None
        if settings.tune == "lora":
            from peft import LoraConfig, inject_adapter_in_model

            lora = LoraConfig(
                r=settings.rank, lora_alpha=2 * settings.rank, target_modules="all-linear"
            )
            inject_adapter_in_model(lora, self.encoder)
        self._tokenizer = load_tokenizer(settings.name, settings.revision, settings.max_tokens)
        commit = resolve_commit(settings.name, settings.revision)
        self._cache_key = (settings.name, commit, settings.max_tokens)
        self._pad_token_id = getattr(architecture, "pad_token_id", None) or 0
        self._accepts_4d_mask = architecture.model_type in _TYPES_WITH_4D_MASK
        self.head = Head(config, architecture.hidden_size)
        has_table = number_count or config.features.categorical or config.features.id_lists
        self.table = TabularModel(config, number_count) if has_table else None
        self.cached = settings.tune == "head" and not current_build.get().preprocess_only
        self.train()

    def train(self, mode: bool = True) -> "TextModel":
        super().train(mode)
        if self._settings.tune == "head":
            self.encoder.eval()
        return self

    def observe(self, examples: Examples) -> None:
        if self.table:
            self.table.observe(examples)

    def inputs(self, examples: Examples) -> Inputs:
        texts = ["\n".join(parts) for parts in examples.inputs["text"].tolist()]
        table_inputs = self.table.inputs(examples) if self.table else {}
        if not self.cached:
            return table_inputs | {"tokens": self._tokenize(texts)}
        encoded = output_cache.shared_cache.get(self._cache_key, texts, self._encode_frozen)
        return table_inputs | {"encoded": torch.from_numpy(encoded)}

    def forward(self, inputs: Inputs) -> Tensor:
        encoded = inputs["encoded"] if self.cached else self._encode(inputs["tokens"])
        outputs: Tensor = self.head(encoded, self.table(inputs) if self.table else None)
        return outputs

    def optimizers(self) -> list[torch.optim.Optimizer]:
        groups: list[dict[str, object]] = [{"params": list(self.head.parameters())}]
        if tuned := [p for p in self.encoder.parameters() if p.requires_grad]:
            rate = self._settings.learning_rate or _LEARNING_RATES[self._settings.tune]
            groups.append({"params": tuned, "lr": rate})
        optimizer = torch.optim.AdamW(groups, self.config.training.learning_rate, fused=True)
        return [optimizer, *(self.table.optimizers() if self.table else ())]

    def _tokenize(self, texts: list[str]) -> Tensor:
        """Token ids, padded with -1 to a multiple of 8."""
        ids = [
            encoding.ids or [self._pad_token_id]
            for encoding in self._tokenizer.encode_batch_fast(texts)
        ]
        lengths = np.array(list(map(len, ids)))
        width = min(-(-int(lengths.max()) // 8) * 8, self._settings.max_tokens)
        tokens = np.full((len(ids), width), -1)
        tokens[np.arange(width) < lengths[:, None]] = np.fromiter(chain(*ids), np.int64)
        return torch.from_numpy(tokens)

    def _encode(self, tokens: Tensor) -> Tensor:
        is_token = tokens >= 0
        mask = is_token[:, None, None, :] if self._accepts_4d_mask else is_token.long()
        ids = tokens.masked_fill(~is_token, self._pad_token_id)
        vectors: Tensor = self.encoder(input_ids=ids, attention_mask=mask).last_hidden_state
        return (vectors * is_token[..., None]).sum(1) / is_token.sum(1, keepdim=True)

    @torch.no_grad()
    def _encode_frozen(self, texts: list[str]) -> output_cache.Vectors:
        return self._encode(self._tokenize(texts).to(self.head.weight.device)).cpu().numpy()
