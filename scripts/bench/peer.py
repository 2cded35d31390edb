"""Does the work of `zlua train.lua --no-shuffle --schedule constant` in PyTorch.

One rank runs eagerly. Several run FSDP2 over gloo. Rank 0 writes metrics.jsonl in --out.
"""

import argparse
import json
import os
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy
from transformers import GPT2LMHeadModel


def load_model(args: argparse.Namespace) -> GPT2LMHeadModel:
    model = GPT2LMHeadModel.from_pretrained(
        args.model,
        dtype=torch.float32,
        attn_implementation="sdpa",
        # The same function as GPT-2's default, in one op instead of eight.
        activation_function="gelu_pytorch_tanh",
        attn_pdrop=0.0,
        embd_pdrop=0.0,
        resid_pdrop=0.0,
        use_cache=False,
    ).train()
    model.to(args.device)
    if args.recompute:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if args.ranks > 1:
        mesh = init_device_mesh("cpu", (args.ranks,))
        for module in [*model.transformer.h, model]:
            fully_shard(module, mesh=mesh)
    return model


def train(rank: int, args: argparse.Namespace) -> list[dict[str, float]]:
    model = load_model(args)
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(
        [
            {"params": [p for p in parameters if p.dim() >= 2], "weight_decay": args.weight_decay},
            {"params": [p for p in parameters if p.dim() < 2], "weight_decay": 0.0},
        ],
        lr=args.lr,
        fused=True,
    )
    tokens = torch.from_numpy(np.fromfile(args.data, "<u2").astype(np.int64))
    batches = tokens.unfold(0, args.seq + 1, args.seq).split(args.batch)
    metrics = []
    for batch in batches[: args.steps]:
        started = time.perf_counter()
        share = batch.chunk(args.ranks)[rank].to(args.device)
        with torch.autocast(args.device, torch.bfloat16, enabled=args.precision == "bf16"):
            loss = cross_entropy(model(share[:, :-1]).logits.flatten(0, 1), share[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, args.clip)
        optimizer.step()
        optimizer.zero_grad()
        mean = loss.detach() / args.ranks
        if args.ranks > 1:
            dist.all_reduce(mean)
        metrics.append({"loss": mean.item(), "seconds": time.perf_counter() - started})
    return metrics


def run_rank(rank: int, args: argparse.Namespace) -> None:
    # As many threads as a rank of zlua takes.
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // args.ranks))
    if args.ranks > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store = dist.FileStore(str(args.out / "store"), args.ranks)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=args.ranks)
    metrics = train(rank, args)
    if rank == 0:
        (args.out / "metrics.jsonl").write_text("".join(json.dumps(m) + "\n" for m in metrics))
    if args.ranks > 1:
        dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "--model", "--data", "--out":
        parser.add_argument(name, type=Path, required=True)
    for name in "--steps", "--batch", "--seq", "--ranks":
        parser.add_argument(name, type=int, required=True)
    for name in "--lr", "--weight-decay", "--clip":
        parser.add_argument(name, type=float, required=True)
    parser.add_argument("--device", choices=["cpu", "cuda"], required=True)
    parser.add_argument("--precision", choices=["fp32", "bf16"], required=True)
    parser.add_argument("--recompute", action="store_true")
    args = parser.parse_args()
    args.out.mkdir(parents=True)
    if args.ranks > 1:
        torch.multiprocessing.spawn(run_rank, (args,), args.ranks)
    else:
        run_rank(0, args)


if __name__ == "__main__":
    main()
