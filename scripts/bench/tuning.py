"""Does the jobs of tuned.lua with trl and transformers, and prints what each step took."""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer


def report(seconds: float, loss: float | None = None) -> None:
    print("measured", json.dumps({"seconds": seconds, "loss": loss}), flush=True)


class Stopwatch(TrainerCallback):
    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.started = time.perf_counter()

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            report(time.perf_counter() - self.started, logs["loss"])


class InOrder(DPOTrainer):
    def _get_train_sampler(self, *_: Any) -> torch.utils.data.Sampler[int]:
        return torch.utils.data.SequentialSampler(self.train_dataset)


def count_e(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    return [completion[0]["content"].count("e") for completion in completions]


def load(args: argparse.Namespace) -> torch.nn.Module:
    model: torch.nn.Module = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    return model


def train(args: argparse.Namespace, rows: list[Any], tokenizer: Any, out: str) -> None:
    shared = {
        "output_dir": out,
        "max_steps": args.steps,
        "learning_rate": 1e-6,
        "lr_scheduler_type": "constant",
        "weight_decay": 0.1,
        "gradient_checkpointing": args.recompute,
        "bf16": False,
        "use_cpu": True,
        "logging_steps": 1,
        "disable_tqdm": True,
        "save_strategy": "no",
        "report_to": [],
    }
    parts = {"train_dataset": Dataset.from_list(rows), "processing_class": tokenizer}
    if args.job == "dpo":
        config = DPOConfig(
            max_length=args.seq + 1, per_device_train_batch_size=args.batch, **shared
        )
        InOrder(load(args), load(args), config, callbacks=[Stopwatch()], **parts).train()
        return
    config = GRPOConfig(
        num_generations=args.group,
        per_device_train_batch_size=args.batch * args.group,
        max_completion_length=args.tokens,
        shuffle_dataset=False,
        **shared,
    )
    GRPOTrainer(load(args), count_e, config, callbacks=[Stopwatch()], **parts).train()


def generate(args: argparse.Namespace, rows: list[Any], tokenizer: Any) -> None:
    model: Any = load(args)
    for step in range(args.steps):
        chats = [rows[(step * args.batch + i) % len(rows)]["prompt"] for i in range(args.batch)]
        batch = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
        )
        started = time.perf_counter()
        made = model.generate(
            **batch, do_sample=True, top_k=0, max_new_tokens=args.tokens, eos_token_id=None
        )
        report((time.perf_counter() - started) / (made.numel() - batch["input_ids"].numel()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["dpo", "grpo", "generate"])
    for name in "--model", "--data":
        parser.add_argument(name, type=Path, required=True)
    for name in "--steps", "--batch", "--seq", "--group", "--tokens":
        parser.add_argument(name, type=int)
    parser.add_argument("--recompute", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    rows = [json.loads(line) for line in args.data.read_text().splitlines()]
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if args.job == "generate":
        generate(args, rows, tokenizer)
        return
    with tempfile.TemporaryDirectory() as out:
        train(args, rows, tokenizer, out)


if __name__ == "__main__":
    main()
