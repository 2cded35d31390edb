"""Trains a tokenizer with the style and the sizes of Gemma 3's, for tokenizer.py.

python scripts/bench/gemma_style.py FOLDER FILE...
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers.trainers import BpeTrainer

ENTRIES = 262_144
SPECIAL = ["<pad>", "<eos>", "<bos>", "<unk>", "<start_of_turn>", "<end_of_turn>"]
PLAIN = [
    *(character * count for character in "\n\t" for count in range(1, 32)),
    *("\u2581" * count for count in range(2, 32)),
    *(f"<unused{number}>" for number in range(6317)),
]


def lines(paths: list[str]) -> Iterator[str]:
    for path in paths:
        yield from Path(path).read_text(errors="replace").replace(" ", "\u2581").splitlines()


def train(paths: list[str]) -> dict[str, int]:
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Split(Regex("\u2581?[^\u2581]+"), "isolated")
    trainer = BpeTrainer(
        vocab_size=ENTRIES,
        special_tokens=[*SPECIAL, *PLAIN, *(f"<0x{byte:02X}>" for byte in range(256))],
        max_token_length=16,
        show_progress=False,
    )
    learner.train_from_iterator(lines(paths), trainer)
    return dict(learner.get_vocab())


def main() -> None:
    folder, vocabulary = Path(sys.argv[1]), train(sys.argv[2:])
    # As in a converted SentencePiece model, every way of making a token from two is a merge.
    merges = [
        (token[:at], token[at:])
        for token in sorted(vocabulary, key=vocabulary.__getitem__)
        for at in range(1, len(token))
        if token[:at] in vocabulary and token[at:] in vocabulary
    ]
    model = models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.Replace(" ", "\u2581")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", None, [("<bos>", 2)])
    file = json.loads(tokenizer.to_str())
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = {
        vocabulary[token]: {"content": token, **flags, "special": token in SPECIAL}
        for token in SPECIAL + PLAIN
    }
    file["added_tokens"] = [{"id": number, **token} for number, token in added.items()]
    config = {"added_tokens_decoder": added, "bos_token": "<bos>", "eos_token": "<eos>"}
    folder.mkdir(parents=True, exist_ok=True)
    for name, value in [("tokenizer.json", file), ("tokenizer_config.json", config)]:
        (folder / name).write_text(json.dumps(value, indent=2, ensure_ascii=False))
    print(f"{len(vocabulary)} entries, {len(merges)} merges, {len(added)} added tokens")


if __name__ == "__main__":
    main()
