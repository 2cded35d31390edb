"""Checks what quantized.lua has left in a folder with PEFT and bitsandbytes.

Given a model's name too, it instead saves that model in the folder, in NF4 with nested absmax.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from bitsandbytes.functional import dequantize_4bit
from bitsandbytes.nn import Params4bit
from checks import Check, logits_error, report
from peer import check_training
from peft import PeftModel
from safetensors.torch import load_file
from torch.nn import Module
from transformers import AutoModelForCausalLM, BitsAndBytesConfig


def quantize(name: str, nested: bool) -> Module:
    scheme = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=nested,
        bnb_4bit_compute_dtype=torch.float32,
    )
    return AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, quantization_config=scheme
    )


def check_weights(model: Module, path: Path) -> Iterator[Check]:
    ours, unequal, quantized = load_file(path), 0, 0
    for name, weight in model.named_parameters():
        if isinstance(weight, Params4bit):
            weight = dequantize_4bit(weight.data, weight.quant_state)
            quantized += weight.numel()
        unequal += (ours[name] != weight).sum().item()
    yield f"unequal weights, with {quantized} in NF4", unequal, 0


def run_checks(folder: Path) -> Iterator[Check]:
    ours = json.loads((folder / "zlua.json").read_bytes())
    # Outside training mode, bitsandbytes computes in bfloat16 on a CPU that has it.
    nested = AutoModelForCausalLM.from_pretrained(folder / "nested", dtype=torch.float32).train()
    error = logits_error(nested, ours["ids"][1], folder / "nested.safetensors")
    yield "logits of a folder with nested absmax", error, 1e-3

    base = quantize(ours["model"], nested=False)
    yield from check_weights(base, folder / "decoded/model.safetensors")
    model = PeftModel.from_pretrained(base, folder / "start/adapter", is_trainable=True).train()
    lines = (folder / "tuned/metrics.jsonl").read_text().splitlines()
    samples = torch.tensor(ours["ids"][2]).unfold(0, ours["seq"] + 1, ours["seq"])
    yield from check_training(ours, model, samples, [json.loads(line) for line in lines])


if __name__ == "__main__":
    if len(sys.argv) > 2:
        quantize(sys.argv[2], nested=True).save_pretrained(Path(sys.argv[1], "nested"))
    else:
        report(run_checks(Path(sys.argv[1])))
