"""Compares zlua's tokenizer with the tokenizers library on random Unicode, then in speed.

python scripts/bench/tokenizer.py FOLDER [--text FILE] [--cases N] [--threads N]
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from array import array
from pathlib import Path
from typing import Any, NamedTuple

HERE = Path(__file__).parent
# Where tokenizers go wrong: ASCII, marks, Hangul, spaces, scripts with marks, and all the rest.
RANGES = [
    (0, 0x7F),
    (0x80, 0x24F),
    (0x300, 0x36F),
    (0x900, 0xFFF),
    (0x1100, 0x11FF),
    (0x1DC0, 0x218F),
    (0xAC00, 0xAC38),
    (0, 0xD7FF),
    (0xE000, 0x1FFFF),
    (0x10000, 0x11FFF),
    (0x20000, 0x10FFFF),
]
PARTS = [*" \n\t\r'.1a\u00a0\u0085\u180e\u017f", "  ", "\r\n", " the", "'s", "'LL", "'re", "2024"]
PARTS += ["\u2581", "   ", " of the", "The", "/", "<0x0A>"]


def random_text(rng: random.Random, added: list[str]) -> str:
    parts = []
    for _ in range(rng.randrange(24)):
        kind = rng.random()
        if kind < 0.5:
            first, last = rng.choice(RANGES)
            parts += [chr(rng.randint(first, last)) for _ in range(rng.randint(1, 3))]
        elif kind < 0.9 or not added:
            parts.append(rng.choice(PARTS))
        else:
            parts.append(rng.choice(added)[: rng.choice([None, None, -1])])
    return "".join(parts)


class Result(NamedTuple):
    ids: list[list[int]]
    seconds: list[float]  # of wall time and of CPU time


def run_zlua(folder: str, texts: list[str], threads: int) -> tuple[Result, list[str], list[float]]:
    """Also gives the ids' texts, and the CPU seconds and the bytes that loading took."""
    with tempfile.TemporaryDirectory() as scratch:
        source, result = Path(scratch, "texts.json"), Path(scratch, "ids")
        source.write_text(json.dumps(texts))
        texts_out = Path(scratch, "decoded")
        command = [HERE.parent / "run", HERE / "tokenizer.lua", folder, source, result, texts_out]
        printed = subprocess.check_output([str(word) for word in [*command, threads]])
        numbers = array("I", result.read_bytes())
        lines = texts_out.read_text().splitlines()
    decoded = [bytes.fromhex(line).decode(errors="replace") for line in lines]
    rows, at = [], 0
    while at < len(numbers):
        rows.append(numbers[at + 1 : at + 1 + numbers[at]].tolist())
        at += 1 + numbers[at]
    figures = [float(word) for word in printed.split()]
    return Result(rows, figures[:2]), decoded, figures[2:]


def run_library(tokenizer: Any, texts: list[str]) -> Result:
    started, started_cpu = time.perf_counter(), time.process_time()
    encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
    seconds = [time.perf_counter() - started, time.process_time() - started_cpu]
    return Result([encoding.ids for encoding in encodings], seconds)


def require_equal(texts: list[str], ours: list[Any], theirs: list[Any]) -> None:
    wrong = [text for text, a, b in zip(texts, ours, theirs, strict=True) if a != b]
    if wrong:
        sys.exit(f"{len(wrong)} texts differ, such as {min(wrong, key=len)[:200]!a}")


def peak_bytes() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def compare_speed(tokenizer: Any, folder: str, text: str, threads: int) -> None:
    # Documents, since the library gives a text only one thread.
    texts = [text[at : at + 4096] for at in range(0, len(text), 4096)]
    ours, theirs = [], []
    for _ in range(7):
        (our_ids, seconds), _, _ = run_zlua(folder, texts, threads)
        ours.append(seconds)
        their_ids, seconds = run_library(tokenizer, texts)
        theirs.append(seconds)
        require_equal(texts, our_ids, their_ids)
    megabytes = len(text.encode()) / 1e6
    for column, clock in enumerate(["wall", "CPU"]):
        a, b = (statistics.median(run[column] for run in runs) for runs in (ours, theirs))
        rates = f"zlua {megabytes / a:.1f} MB/s, tokenizers {megabytes / b:.1f} MB/s"
        print(f"{clock} time: {rates}, ratio {b / a:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="with a tokenizer.json")
    parser.add_argument("--text", type=Path, help="a file to time both on")
    parser.add_argument("--cases", type=int, default=200_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    options = parser.parse_args()
    os.environ["RAYON_NUM_THREADS"] = str(options.threads)
    from tokenizers import Tokenizer

    started, resident = time.process_time(), peak_bytes()
    tokenizer = Tokenizer.from_file(f"{options.folder}/tokenizer.json")
    their_loading = [time.process_time() - started, peak_bytes() - resident]
    tokenizer.no_truncation()
    tokenizer.no_padding()
    added = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
    rng = random.Random(options.seed)
    texts = [random_text(rng, added) for _ in range(options.cases)]
    texts.append("".join(texts[:20_000]))  # which zlua cuts into parts
    (ids, _), decoded, our_loading = run_zlua(options.folder, texts, options.threads)
    require_equal(texts, ids, run_library(tokenizer, texts).ids)
    require_equal(texts, decoded, tokenizer.decode_batch(ids, skip_special_tokens=False))
    print(f"the same ids and decoded text for {options.cases} random texts")
    for name, (seconds, size) in [("zlua", our_loading), ("tokenizers", their_loading)]:
        print(
            f"loading: {name} {seconds:.2f} s of CPU time, {size / 2**20:.0f} MiB more at the peak"
        )
    if options.text:
        compare_speed(tokenizer, options.folder, options.text.read_text(), options.threads)


if __name__ == "__main__":
    main()
