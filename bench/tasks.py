"""Small real training tasks, for the study of injected faults. The text is Python's manual."""

import re
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"
# Without the rules of tables and headings: a batch of those is a true spike.
_TEXT = " ".join(re.sub(r"[-=+*|~^]{2,}", " ", "".join(topics.values())).split())


class Task(NamedTuple):
    model: nn.Module
    layers: list[str]
    batch: Callable[[], dict[str, Tensor]]  # a random one, with labels
    learning_rate: float


def _windows(tokens: Tensor, count: int, length: int) -> Tensor:
    return tokens.unfold(0, length, 1)[torch.randint(len(tokens) - length, (count,))]


def _language_model(config: Any, layers: str) -> Task:
    model = transformers.AutoModelForCausalLM.from_config(config)
    text = torch.tensor(list(_TEXT.encode()))

    def batch() -> dict[str, Tensor]:
        return dict.fromkeys(("input_ids", "labels"), _windows(text, 8, 32))

    return Task(model, [f"{layers}.{at}" for at in range(6)], batch, 3e-4)


_SIZES = {"vocab_size": 256, "hidden_size": 64, "num_hidden_layers": 6, "num_attention_heads": 4}
_SIZES |= {"bos_token_id": 0, "eos_token_id": 0, "max_position_embeddings": 32, "use_cache": False}


def llama() -> Task:
    config = transformers.LlamaConfig.from_dict(_SIZES | {"intermediate_size": 160})
    return _language_model(config, "model.layers")


def gpt2() -> Task:
    """With dropout, and its embedding tied to its head."""
    return _language_model(transformers.GPT2Config.from_dict(_SIZES), "transformer.h")


def resnet() -> Task:
    """Tells ten patterns apart in heavy noise."""
    sizes = {"embedding_size": 16, "hidden_sizes": [16, 24, 32], "depths": [2, 2, 2]}
    config = transformers.ResNetConfig.from_dict(sizes | {"layer_type": "basic", "num_labels": 10})
    patterns = torch.randn(10, 3, 32, 32)

    def batch() -> dict[str, Tensor]:
        labels = torch.randint(10, (16,))
        return {"pixel_values": patterns[labels] + 2 * torch.randn(16, 3, 32, 32), "labels": labels}

    layers = [f"resnet.encoder.stages.{at // 2}.layers.{at % 2}" for at in range(6)]
    return Task(transformers.ResNetForImageClassification(config), layers, batch, 1e-3)


def minilm() -> Task:
    """A pretrained BERT learns which of eight topics a passage is from."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        PRETRAINED, num_labels=8
    )
    model.bert.embeddings.word_embeddings.requires_grad_(False)  # half of the optimizer's time
    longest = sorted(topics.values(), key=len)[-8:]
    texts = [torch.tensor(tokenizer(text, verbose=False).input_ids) for text in longest]

    def batch() -> dict[str, Tensor]:
        labels = torch.randint(8, (4,))
        passages = [_windows(texts[label], 1, 16) for label in labels]
        return {"input_ids": torch.cat(passages), "labels": labels}

    return Task(model.train(), [f"bert.encoder.layer.{at}" for at in range(6)], batch, 5e-5)


TASKS = {task.__name__: task for task in (llama, gpt2, resnet, minilm)}
