"""Times the preparing of made-up chats, by zlua's loader and by apply_chat_template.

Each side reads the same file, in a fresh process, and its CPU time is counted. zlua also finds
the labels and writes its cache. transformers' imports are not counted.
"""

import argparse
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
LOADER = """
local z = require "zlua"
local options = { seq = 4096, tokenizer = z.data.Tokenizer(os.getenv("MODEL")) }
print(z.data.Loader(os.getenv("CHATS"), options).tokens)
"""


def write_chats(path: Path, count: int) -> None:
    words, draw = (ROOT / "scripts/sample.txt").read_text().split(), random.Random(0)

    def say(role: str, length: int) -> dict[str, str]:
        start = draw.randrange(len(words) - length)
        return {"role": role, "content": " ".join(words[start : start + draw.randint(1, length)])}

    with path.open("w") as file:
        for _ in range(count):
            turns = [(say("user", 40), say("assistant", 120)) for _ in range(draw.randint(1, 3))]
            print(json.dumps({"messages": list(itertools.chain(*turns))}), file=file)


def run_peer(model: str, path: str) -> None:
    from transformers import AutoTokenizer  # noqa: PLC0415 - the parent stays small

    tokenizer, start = AutoTokenizer.from_pretrained(model), time.process_time()
    with Path(path).open() as file:
        while lines := list(itertools.islice(file, 1000)):
            chats = [json.loads(line)["messages"] for line in lines]
            tokenizer.apply_chat_template(chats, return_dict=False)
    print(time.process_time() - start)


def run_zlua(model: str, path: Path) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as cache:
        variables = {**os.environ, "XDG_CACHE_HOME": cache, "MODEL": model, "CHATS": str(path)}
        words = [str(ROOT / "build/zlua"), "-e", LOADER]
        child = subprocess.Popen(words, env=variables, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
    if status != 0:
        sys.exit("zlua failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder with a tokenizer and a chat template")
    parser.add_argument("--chats", type=int, default=100_000)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--peer", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.peer:
        run_peer(args.model, args.peer)
        return
    with tempfile.TemporaryDirectory() as folder:
        whole, part = Path(folder, "whole.jsonl"), Path(folder, "part.jsonl")
        write_chats(whole, args.chats)
        write_chats(part, args.chats // 10)
        ours, theirs = [], []
        for _ in range(args.runs):
            ours.append(run_zlua(args.model, whole))
            peer = [sys.executable, __file__, args.model, "--peer", str(whole)]
            theirs.append(float(subprocess.check_output(peer)))
        seconds, peak = (statistics.median(column) for column in zip(*ours, strict=True))
        print(f"{args.chats} chats, {whole.stat().st_size / 1e6:.0f} MB")
        print(f"zlua: {seconds:.1f} s; transformers: {statistics.median(theirs):.1f} s")
        print(f"peak: {peak:.0f} MiB; for a tenth: {run_zlua(args.model, part)[1]:.0f} MiB")


if __name__ == "__main__":
    main()
