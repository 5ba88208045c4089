"""Tiny random networks in the layout of Hugging Face, and text for them."""

import random

import torch

TOPICS = {"farm": "wheat corn cattle", "money": "bank rate loan", "oil": "crude barrel pump"}
FILLER = "the of says new"


def write_encoder(directory, seed=0, dropout=0.1):
    from transformers import BertConfig, BertModel, BertTokenizer

    words = " ".join(["[PAD] [UNK] [CLS] [SEP] [MASK]", FILLER, *TOPICS.values()]).split()
    BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(directory)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    sizes |= {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    torch.manual_seed(seed)
    BertModel(BertConfig(vocab_size=len(words), num_hidden_layers=1, **sizes)).save_pretrained(
        directory
    )
    return str(directory)


def write_resnet(directory):
    from transformers import ResNetConfig, ResNetModel

    torch.manual_seed(0)
    config = ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], layer_type="basic")
    ResNetModel(config).save_pretrained(directory)
    return str(directory)


def make_titles(count, seed=0):
    generator, rows = random.Random(seed), []
    for topic in generator.choices(list(TOPICS), k=count):
        words = generator.choices(TOPICS[topic].split(), k=3)
        words += generator.choices(FILLER.split(), k=generator.randrange(8))
        rows.append({"title": " ".join(words), "x": generator.random(), "y": topic})
    return rows
