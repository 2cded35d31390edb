"""Checks the results that main.lua has left in a folder. Prints a line for each check."""

import json
import logging
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file
from torch.nn import Module
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer

# A check's name, the difference that it found, and the most that is allowed.
Check = tuple[str, float, float]


class Complaints(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.count = 0

    def emit(self, record: logging.LogRecord) -> None:
        self.count += 1


def load(name: str | Path) -> Module:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def unequal(ours: list[int], theirs: list[int]) -> int:
    return sum(a != b for a, b in zip(ours, theirs, strict=False)) + abs(len(ours) - len(theirs))


def logits_error(model: Module, ids: list[int], path: Path) -> float:
    with torch.no_grad():
        return (model(torch.tensor([ids])).logits - load_file(path)[path.stem]).abs().max().item()


def loss_of(model: Module, sample: torch.Tensor) -> torch.Tensor:
    return cross_entropy(model(sample[None, :-1]).logits[0], sample[1:])


def check_tokens(ours: dict, name: str | Path, label: str) -> Iterator[Check]:
    tokenizer = AutoTokenizer.from_pretrained(name, model_max_length=sys.maxsize)
    pairs = list(zip(ours["ids"], tokenizer(ours["texts"])["input_ids"], strict=True))
    for chat in ours.get("chats", []):
        encoded = tokenizer.apply_chat_template(
            chat["messages"], add_generation_prompt=True, return_dict=True
        )
        pairs.append((chat["ids"], encoded["input_ids"]))
    yield f"{label} of {len(pairs)} texts and chats", sum(unequal(*pair) for pair in pairs), 0


def check_inference(ours: dict, model: Module, folder: Path) -> Iterator[Check]:
    ids = torch.tensor([ours["ids"][0]])
    with torch.no_grad():
        for _ in range(50):
            ids = torch.cat([ids, model(ids, logits_to_keep=1).logits.argmax(-1)], 1)
    yield "50 greedy tokens", unequal(ours["greedy"], ids[0, -50:].tolist()), 0
    yield "logits", logits_error(model, ours["ids"][1], folder / "base.safetensors"), 1e-3


def check_training(
    ours: dict, model: Module, samples: torch.Tensor, metrics: list[dict]
) -> Iterator[Check]:
    # In float32, PyTorch's own gradient norms for GPT-2 drift by 1e-3 within ten steps.
    parameters = list(model.double().parameters())
    groups = [
        {"params": [p for p in parameters if p.dim() >= 2], "weight_decay": 0.1},
        {"params": [p for p in parameters if p.dim() < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=ours["lr"], fused=True)
    losses, norms = [], []
    for step in range(ours["steps"]):
        loss = loss_of(model, samples[step % len(samples)])
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(abs(metrics[step]["loss"] - loss.item()))
        norms.append(abs(metrics[step]["grad_norm"] / norm.item() - 1))
    yield f"losses of {len(losses)} steps", max(losses), 1e-3
    yield "their gradient norms, relative", max(norms), 1e-3


def check_exports(ours: dict, samples: torch.Tensor, loss: float, folder: Path) -> Iterator[Check]:
    complaints, ids, adapted = Complaints(), ours["ids"][1], folder / "adapted.safetensors"
    transformers.logging.add_handler(complaints)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        model, info = AutoModelForCausalLM.from_pretrained(
            folder / "full/model", output_loading_info=True
        )
        yield from check_tokens(ours, folder / "full/model", "ids, by the export,")
        peft = PeftModel.from_pretrained(load(ours["model"]), folder / "lora/adapter")
    for warning in caught:
        print(warning.message)
    yield "missing or unexpected keys", sum(len(keys) for keys in info.values()), 0
    yield "warnings", complaints.count + len(caught), 0
    with torch.no_grad():
        theirs = torch.stack([loss_of(model, sample) for sample in samples]).mean().item()
    yield "the export's loss", abs(loss - theirs), 1e-4
    yield "logits with the adapters in PEFT", logits_error(peft, ids, adapted), 1e-3
    yield "logits with them merged", logits_error(load(folder / "lora/model"), ids, adapted), 1e-3
    with peft.disable_adapter():
        yield "adapters that change nothing", logits_error(peft, ids, adapted) < 0.1, 0


def run_checks(folder: Path) -> Iterator[Check]:
    ours = json.loads((folder / "zlua.json").read_bytes())
    lines = (folder / "full/metrics.jsonl").read_text().splitlines()
    metrics = [json.loads(line) for line in lines]
    samples = torch.tensor(ours["ids"][2]).unfold(0, ours["seq"] + 1, ours["seq"])
    model = load(ours["model"])
    yield from check_tokens(ours, ours["model"], "ids")
    yield from check_inference(ours, model, folder)
    yield from check_training(ours, model, samples, metrics)
    yield from check_exports(ours, samples, metrics[-1]["val_loss"], folder)


def main() -> None:
    transformers.logging.disable_progress_bar()
    failed = False
    for name, difference, limit in run_checks(Path(sys.argv[1])):
        agrees = difference <= limit
        print(f"  {'ok  ' if agrees else 'FAIL'} {name}: {difference:.2g} (at most {limit:g})")
        failed = failed or not agrees
    sys.exit(failed)


if __name__ == "__main__":
    main()
