"""Loads the export of each family that main.lua has left in a folder, and checks its logits."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

from checks import Check, complaints, logits_error, report
from transformers import AutoModelForCausalLM, __version__

# Only eager attention caps Gemma 2's scores, and only eager experts take any width.
EAGER = {"attn_implementation": "eager"}
if not __version__.startswith("4."):
    EAGER["experts_implementation"] = "eager"
# Version 5 gives this advice for Phi-3.5's own config too, and version 4 refuses one that takes it.
LONGROPE_ADVICE = "Please set the `factor` field of `rope_parameters`"


def run_checks(folder: Path) -> Iterator[Check]:
    ids, paths = json.loads((folder / "ids.json").read_bytes()), folder.glob("*.safetensors")
    for path in sorted(paths):
        with complaints() as caught:
            model, info = AutoModelForCausalLM.from_pretrained(
                folder / path.stem / "model", output_loading_info=True, **EAGER
            )
        keys = sum(len(keys) for keys in info.values())
        warnings = sum(LONGROPE_ADVICE not in message for message in caught)
        yield f"{path.stem}: missing or unexpected keys, and warnings", keys + warnings, 0
        yield f"{path.stem}: logits", logits_error(model, ids, path), 1e-4


if __name__ == "__main__":
    report(run_checks(Path(sys.argv[1])))
