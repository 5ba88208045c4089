"""LoRA on BANKING77, against transformers' Trainer with PEFT."""

from argparse import Namespace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
import transformers
from peft import LoraConfig, get_peft_model

from benchmarks.gpu.product import BacklogResult, read_clock, run_backlog, write_config
from cl_runtime.data.clean import clean_table
from cl_runtime.features.examples import pack_examples
from cl_runtime.learning.factory import load_predictor
from cl_runtime.store.model_store import ModelStore

BATCH_SIZE = 32
SHAPES = {
    "MiniLM": {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6},
    "BERT-base": {},
    "tiny": {"hidden_size": 12, "intermediate_size": 12, "num_hidden_layers": 1},
}


def write_encoder(shape: str, options: Namespace, directory: Path) -> str:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    config = transformers.BertConfig(**SHAPES["tiny" if options.tiny else shape])
    transformers.BertModel(config).save_pretrained(directory / "encoder")
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.tokenizer)
    tokenizer.save_pretrained(directory / "encoder")
    return str(directory / "encoder")


def make_sections(encoder: str) -> dict:
    return {
        "label": {"column": "category", "task": "multiclass"},
        "features": {"text": ["text"]},
        "model": {"encoder": {"name": encoder, "tune": "lora"}},
        "training": {"batch_size": BATCH_SIZE},
    }


def compare(shape: str, options: Namespace, directory: Path) -> None:
    """One pass over the rows is the first fit, and three more are the backlog."""
    encoder = write_encoder(shape, options, directory)
    config_path = write_config(directory, make_sections(encoder))
    rows = pd.read_csv(options.banking77)[: 1600 if options.tiny else None]
    test, history = rows[:1000], rows[1000:]
    stream = pd.concat(history.sample(frac=1, random_state=seed) for seed in range(3))
    stream = stream[: int(len(stream) * options.scale)]
    history.to_parquet(directory / "history/rows.parquet", index=False)
    stream.to_parquet(directory / "stream/rows.parquet", index=False)
    result = run_backlog(config_path)
    peer_rate, peer_loss = None, np.nan
    if options.peers:
        peer_rate, peer_loss = run_trainer(encoder, history, stream, test, options, directory)
    result.print_summary(f"LoRA, {shape}", "Trainer", peer_rate)
    print(f"  test loss {compute_test_loss(result, test):.3f}; Trainer {peer_loss:.3f}", flush=True)


def compute_test_loss(result: BacklogResult, test: pd.DataFrame) -> float:
    config = result.config
    predictor = load_predictor(
        config, ModelStore(config).checkpoints.load(result.commits[-1].checkpoint)
    )
    probabilities = predictor.predict(
        pack_examples(clean_table(pa.Table.from_pandas(test), config), config)
    )
    columns = [predictor.classes.index(name) for name in test["category"]]
    return -np.log(probabilities[np.arange(len(test)), columns]).mean()


class StepClock(transformers.TrainerCallback):
    """Times the steps after `first_step`."""

    def __init__(self, first_step: int) -> None:
        self.first_step = first_step

    def on_step_end(self, args, state, control, **_) -> None:
        if state.global_step == self.first_step:
            self.start = read_clock()

    def on_train_end(self, args, state, control, **_) -> None:
        self.seconds_per_step = (read_clock() - self.start) / (state.global_step - self.first_step)


def run_trainer(encoder, history, stream, test, options, directory) -> tuple[float, float]:
    """Rows a second over the backlog, tokenised beforehand, and the test loss."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder)
    classes = sorted({*history["category"], *test["category"]})

    def tokenize(rows: pd.DataFrame) -> list[dict]:
        token_ids = tokenizer(list(rows["text"]), truncation=True, max_length=128)["input_ids"]
        labels = map(classes.index, rows["category"])
        return [{"input_ids": i, "labels": y} for i, y in zip(token_ids, labels, strict=True)]

    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        encoder, num_labels=len(classes)
    )
    adapter = LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=16, target_modules="all-linear")
    clock = StepClock(len(history) // BATCH_SIZE)
    trainer = transformers.Trainer(
        get_peft_model(model, adapter),
        transformers.TrainingArguments(
            str(directory / "trainer"),
            per_device_train_batch_size=BATCH_SIZE,
            per_device_eval_batch_size=256,
            num_train_epochs=1,
            learning_rate=1e-3,
            bf16=options.device == "cuda",
            save_strategy="no",
            logging_strategy="no",
            logging_nan_inf_filter=False,
            disable_tqdm=True,
            report_to="none",
        ),
        transformers.DataCollatorWithPadding(tokenizer, pad_to_multiple_of=8),
        tokenize(pd.concat([history, stream])),
        callbacks=[clock],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return BATCH_SIZE / clock.seconds_per_step, trainer.evaluate(tokenize(test))["eval_loss"]
