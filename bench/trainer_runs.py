"""Long, sound runs inside real trainers, on a tiny Llama that reads Python's manual by the byte."""

import copy
import random
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import gradnorm

from .recipes import next_bytes


def llama() -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 64, "pad_token_id": 0}
    layers = {"num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig.from_dict(sizes | layers))


def tokenizer() -> Any:
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    letters = Tokenizer(models.BPE({chr(code): code for code in range(256)}, []))
    letters.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=letters, pad_token="\0", eos_token="\2")


def passages(count: int) -> list[str]:
    text, dice = "".join(topics.values()).encode("ascii", "ignore").decode(), random.Random(0)
    return [text[(at := dice.randrange(len(text) - 24)) : at + 24] for _ in range(count)]


def _plain(settings: dict[str, Any]) -> Any:
    from transformers import Trainer, TrainingArguments

    batches = range(2 * settings["max_steps"])
    data = [{"input_ids": x, "labels": x} for _ in batches for x in next_bytes()[0]]
    return Trainer(llama(), TrainingArguments(learning_rate=2e-3, **settings), train_dataset=data)


def _pretrained(settings: dict[str, Any]) -> Any:
    (trainer := _plain(settings | {"max_steps": 200})).train()
    return trainer.model


def _trl(kind: str, model: Any, rows: list[Any], settings: dict[str, Any], **more: Any) -> Any:
    import trl
    from datasets import Dataset

    arguments = getattr(trl, f"{kind}Config")(bf16=False, gradient_checkpointing=False, **settings)
    return getattr(trl, f"{kind}Trainer")(
        model,
        args=arguments,
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer(),
        **more,
    )


def _lora(settings: dict[str, Any]) -> Any:
    from peft import LoraConfig

    rows, own = [{"text": each} for each in passages(6000)], settings | {"learning_rate": 1e-3}
    adapters = LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    return _trl("SFT", _pretrained(settings), rows, own, peft_config=adapters)


def _dpo(settings: dict[str, Any]) -> Any:
    """A passage's own ending is preferred to that of another."""
    texts, model = passages(6000), _pretrained(settings)
    pairs = zip(texts, reversed(texts))
    rows = [{"prompt": a[:16], "chosen": a[16:], "rejected": b[16:]} for a, b in pairs]
    own = settings | {"learning_rate": 2e-4}
    return _trl("DPO", model, rows, own, ref_model=copy.deepcopy(model))


def _by_reward(kind: str, settings: dict[str, Any]) -> Any:
    """The reward is the count of letters that are as in the passage."""

    def reward(completions: list[str], ending: list[str], **_: Any) -> list[float]:
        return [float(sum(map(str.__eq__, *pair))) for pair in zip(completions, ending)]

    rows = [{"prompt": each[:16], "ending": each[16:]} for each in passages(6000)]
    own = settings | {"learning_rate": 2e-4, "num_generations": 4, "max_completion_length": 3}
    own["beta"] = 0.0  # a reference model would be loaded from a path
    return _trl(kind, _pretrained(settings), rows, own, reward_funcs=reward)


TRAINERS: dict[str, Callable[[dict[str, Any]], Any]] = {
    "Llama in the transformers Trainer": _plain,
    "LoRA in TRL's SFTTrainer": _lora,
    "TRL's DPOTrainer": _dpo,
    "TRL's GRPOTrainer": partial(_by_reward, "GRPO"),
    "TRL's RLOOTrainer": partial(_by_reward, "RLOO"),
}


def record(name: str, steps: int, path: Path) -> None:
    quiet = {"save_strategy": "no", "disable_tqdm": True, "logging_strategy": "no"}
    settings = {"output_dir": str(path.parent), "max_steps": steps, "use_cpu": True, **quiet}
    trainer = TRAINERS[name](settings)
    attached = gradnorm.integrations.transformers.attach(trainer, history=steps)
    trainer.train()
    attached.clipper.save_history(path)
