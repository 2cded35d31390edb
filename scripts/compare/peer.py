"""Checks the results that main.lua has left in a folder. Prints a line for each check."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from checks import Check, complaints, logits_error, report
from peft import PeftModel
from torch.nn import Module
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer


def load(name: str | Path) -> Module:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def unequal(ours: list[int], theirs: list[int]) -> int:
    return sum(a != b for a, b in zip(ours, theirs, strict=False)) + abs(len(ours) - len(theirs))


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
    parameters = [p for p in model.parameters() if p.requires_grad]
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
    ids, adapted = ours["ids"][1], folder / "adapted.safetensors"
    with complaints() as caught:
        model, info = AutoModelForCausalLM.from_pretrained(
            folder / "full/model", output_loading_info=True
        )
        yield from check_tokens(ours, folder / "full/model", "ids, by the export,")
        peft = PeftModel.from_pretrained(load(ours["model"]), folder / "lora/adapter")
    yield "missing or unexpected keys", sum(len(keys) for keys in info.values()), 0
    yield "warnings", len(caught), 0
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
    # In float32, PyTorch's own gradient norms for GPT-2 drift by 1e-3 within ten steps.
    yield from check_training(ours, model.double(), samples, metrics)
    yield from check_exports(ours, samples, metrics[-1]["val_loss"], folder)


if __name__ == "__main__":
    report(run_checks(Path(sys.argv[1])))
