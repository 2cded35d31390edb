"""Does the work of `zlua train.lua --no-shuffle --schedule constant` in PyTorch.

Several ranks meet through a file and talk over gloo on the loopback. Rank 0 writes metrics.jsonl
in --out.
"""

import argparse
import gc
import json
import os
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

# Trains on a rank's share of a batch, and returns its loss.
Step = Callable[[torch.Tensor], torch.Tensor]

GPT2_SETTINGS = {
    # The same function as GPT-2's default, in one op instead of eight.
    "activation_function": "gelu_pytorch_tanh",
    "attn_pdrop": 0.0,
    "embd_pdrop": 0.0,
    "resid_pdrop": 0.0,
}
# zlua's NF4, which nests no absmax, and its precision.
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.float32}


class Loss(torch.nn.Module):
    """A model from transformers, as a function from token sequences to their mean loss."""

    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__()
        is_gpt2 = AutoConfig.from_pretrained(args.model).model_type == "gpt2"
        self.model = AutoModelForCausalLM.from_pretrained(
            args.model,
            dtype=torch.float32,
            attn_implementation="sdpa",
            experts_implementation=args.experts,
            use_cache=False,
            **(GPT2_SETTINGS if is_gpt2 else {}),
            **({"quantization_config": BitsAndBytesConfig(**NF4)} if args.qlora else {}),
        )
        if args.qlora:
            from peft import PeftModel  # which would add to the other peers' memory

            PeftModel.from_pretrained(self.model, args.qlora, is_trainable=True)  # in place
        self.blocks = list(self.model.base_model.h if is_gpt2 else self.model.base_model.layers)
        if args.recompute:
            self.model.gradient_checkpointing_enable({"use_reentrant": False})
        self.head_loss = self.eager_head_loss

    def compile_by_block(self) -> None:
        """The blocks share one compiled graph, and the head and the loss are another."""
        for block in self.blocks:
            block.compile(fullgraph=True, dynamic=False)
        self.head_loss = torch.compile(self.eager_head_loss, fullgraph=True, dynamic=False)

    def eager_head_loss(self, features: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return cross_entropy(self.model.lm_head(features).flatten(0, 1), labels.flatten())

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        features = self.model.base_model(tokens[:, :-1]).last_hidden_state
        return self.head_loss(features, tokens[:, 1:])


def adamw(model: Loss, args: argparse.Namespace) -> torch.optim.AdamW:
    parameters = [p for p in model.parameters() if p.requires_grad]
    return torch.optim.AdamW(
        [
            {"params": [p for p in parameters if p.dim() >= 2], "weight_decay": args.weight_decay},
            {"params": [p for p in parameters if p.dim() < 2], "weight_decay": 0.0},
        ],
        lr=args.lr,
        fused=True,
    )


def pytorch_step(model: Loss, args: argparse.Namespace) -> Step:
    forward = model
    if args.mode == "compile":
        model.compile_by_block()
    elif args.mode == "ddp":
        forward = DistributedDataParallel(
            model, broadcast_buffers=False, gradient_as_bucket_view=True
        )
    elif args.mode == "fsdp2":
        mesh = init_device_mesh("cpu", (args.ranks,))
        for module in [*model.blocks, model]:
            fully_shard(module, mesh=mesh)
    parameters, optimizer = list(model.parameters()), adamw(model, args)

    def step(tokens: torch.Tensor) -> torch.Tensor:
        with torch.autocast(args.device, torch.bfloat16, enabled=args.precision == "bf16"):
            loss = forward(tokens)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, args.clip)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def deepspeed_step(model: Loss, args: argparse.Namespace) -> Step:
    import deepspeed  # optional

    config = {
        "train_micro_batch_size_per_gpu": args.batch // args.ranks,
        "gradient_clipping": args.clip,
        "zero_optimization": {"stage": 3},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=adamw(model, args), config=config)

    def step(tokens: torch.Tensor) -> torch.Tensor:
        loss = engine(tokens)
        engine.backward(loss)
        engine.step()
        return loss

    return step


def train(rank: int, args: argparse.Namespace) -> list[dict[str, float]]:
    model = Loss(args).train().to(args.device)
    step = (deepspeed_step if args.mode == "deepspeed" else pytorch_step)(model, args)
    tokens = torch.from_numpy(np.fromfile(args.data, "<u2").astype(np.int64))
    batches = tokens.unfold(0, args.seq + 1, args.seq).split(args.batch)
    metrics = []
    for batch in batches[: args.steps]:
        started = time.perf_counter()
        mean = step(batch.chunk(args.ranks)[rank].to(args.device)).detach() / args.ranks
        if args.ranks > 1:
            dist.all_reduce(mean)
        metrics.append({"loss": mean.item(), "seconds": time.perf_counter() - started})
    return metrics


def run_rank(rank: int, args: argparse.Namespace) -> None:
    # As many threads as a rank of zlua takes.
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // args.ranks))
    if args.ranks > 1:
        os.environ.update(
            GLOO_SOCKET_IFNAME="lo",
            # DeepSpeed reads these. With LOCAL_SIZE it reduces through shared memory, which it
            # names after the address and the port; nothing listens there.
            RANK=str(rank),
            LOCAL_RANK=str(rank),
            WORLD_SIZE=str(args.ranks),
            LOCAL_SIZE=str(args.ranks),
            MASTER_ADDR="127.0.0.1",
            MASTER_PORT="29500",
        )
        store = dist.FileStore(str(args.out / "store"), args.ranks)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=args.ranks)
    metrics = train(rank, args)
    if rank == 0:
        (args.out / "metrics.jsonl").write_text("".join(json.dumps(m) + "\n" for m in metrics))
    if args.ranks > 1:
        # With the model alive, or a peer still at work, gloo's threads may abort the process.
        gc.collect()
        dist.barrier()
        dist.destroy_process_group()
    if args.mode == "deepspeed":  # which leaves its shared memory behind
        name = f"deepspeed_allreduce_buffer_{os.getuid()}_127.0.0.1_29500_{rank}"
        Path("/dev/shm", name).unlink(missing_ok=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "--model", "--data", "--out":
        parser.add_argument(name, type=Path, required=True)
    for name in "--steps", "--batch", "--seq", "--ranks":
        parser.add_argument(name, type=int, required=True)
    for name in "--lr", "--weight-decay", "--clip":
        parser.add_argument(name, type=float, required=True)
    parser.add_argument(
        "--mode", choices=["eager", "compile", "ddp", "fsdp2", "deepspeed"], required=True
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], required=True)
    parser.add_argument("--precision", choices=["fp32", "bf16"], required=True)
    parser.add_argument("--experts", choices=["eager", "grouped_mm"])
    parser.add_argument("--qlora", type=Path, help="adapters to train, on a base in NF4")
    parser.add_argument("--recompute", action="store_true")
    args = parser.parse_args()
    args.out.mkdir(parents=True)
    if args.ranks > 1:
        torch.multiprocessing.spawn(run_rank, (args,), args.ranks)
    else:
        run_rank(0, args)


if __name__ == "__main__":
    main()
