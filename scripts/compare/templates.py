"""Writes what transformers makes of some chats, with every template in the trl package.

The folder gets a tokenizer that has all their markers, and cases.jsonl, with a line for each
template. templates.lua checks zlua against those.
"""

import importlib.util
import json
import re
import sys
from pathlib import Path

from transformers import PreTrainedTokenizerFast

WEATHER = {
    "name": "weather",
    "description": "The weather in a city, in °C or <b>°F</b>.",
    "parameters": {
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": 'Its name, as in "Zürich".'},
            "unit": {"type": "string", "enum": ["c", "f"], "default": "c", "description": "Unit."},
            "days": {"type": "array", "items": {"type": "integer"}, "description": "From today."},
            "near": {
                "type": "object",
                "description": "A point.",
                "properties": {"km": {"type": "number", "minimum": 0.5, "maximum": 100.0}},
            },
            "exact": {"type": ["boolean", "null"], "description": "Whether to round."},
        },
        "required": ["city"],
    },
}
TOOLS = [{"type": "function", "function": WEATHER}]
ARGUMENTS = {"city": 'Zürich\'s "old"\ntown', "days": [0, 1], "near": {"km": 2.0}, "exact": None}


def say(role: str, content: object, **fields: object) -> dict:
    return {"role": role, "content": content, **fields}


def call(*arguments: object, **fields: object) -> dict:
    calls = [
        {"id": f"call0000{i}", "type": "function", "function": {"name": "weather", "arguments": a}}
        for i, a in enumerate(arguments)
    ]
    return say("assistant", "", tool_calls=calls, **fields)


def result(content: str, number: int = 0) -> dict:
    return say("tool", content, name="weather", tool_call_id=f"call0000{number}")


def in_parts(messages: list[dict]) -> list[dict]:
    return [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in messages]


ASK, ANSWER = say("user", "Is it warm?"), say("assistant", "It is 21 °C.")
TALK = [
    say("system", " Be brief.\n"),
    say("user", "Name a grain. \u3000"),
    say("assistant", "\nRye, or cafe\u0301 \U0001f642 "),
    say("user", "Say it again: {{ 1 }} <b>"),
    say("assistant", "<b>Rye</b>"),
]
THOUGHTS = [
    ASK,
    say("assistant", "<think>\nLook.\n</think>\n\nYes."),
    say("user", "Sure?"),
    say("assistant", "Quite.", reasoning_content="Look again."),
]
CHATS: dict[str, tuple[list[dict], list[dict] | None]] = {
    "question": ([ASK], None),
    "answer": ([ASK, ANSWER], None),
    "talk": (TALK, None),
    "unfinished": (TALK[1:4], None),
    "parts": (in_parts(TALK), None),
    "reasoning": (THOUGHTS, None),
    "call": ([TALK[0], ASK, call(ARGUMENTS)], TOOLS),
    "result": ([ASK, call(ARGUMENTS, reasoning_content="Ask."), result("21"), ANSWER], TOOLS),
    "two calls": (
        [*TALK, ASK, call({"city": "Bern"}, {}), result("19"), result('{"c": 21}', 1), ANSWER],
        TOOLS,
    ),
    "call as text": ([ASK, call(json.dumps(ARGUMENTS)), result("21"), ANSWER], TOOLS),
}


def make_tokenizer(sources: list[str], folder: Path) -> PreTrainedTokenizerFast:
    small = Path(__file__).parents[2] / "spec/fixtures/tokenizers/qwen/tokenizer.json"
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_file=str(small), bos_token="<bos>", eos_token="<eos>", pad_token="<pad>"
    )
    marker = (
        r"<[|｜][\w▁:]+[|｜]?>|<\w+\|>|<(?:start|end)_of_\w+>"
        r"|</s>|</assistant>|\[/?[A-Z_]{4,}\]"
    )
    markers = sorted({found for source in sources for found in re.findall(marker, source)})
    tokenizer.add_tokens(markers, special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.save_pretrained(folder)
    return tokenizer


def run(tokenizer: PreTrainedTokenizerFast, source: str, name: str, prompt: bool) -> dict:
    messages, tools = CHATS[name]
    case = {"name": name, "messages": messages, "tools": tools, "prompt": prompt}
    options = {"tools": tools, "chat_template": source, "add_generation_prompt": prompt}
    is_marked = bool(re.search(r"\{%-?\s*generation", source))
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False, **options)
        encoded = tokenizer.apply_chat_template(
            messages, return_assistant_tokens_mask=is_marked, **options
        )
    except Exception as error:  # noqa: BLE001 - a template may raise anything
        return {**case, "error": str(error)}
    return {
        **case,
        "text": text,
        "ids": encoded["input_ids"],
        "mask": encoded.get("assistant_masks"),
    }


def main() -> None:
    folder, package = Path(sys.argv[1]), importlib.util.find_spec("trl")
    if not (package and package.origin):
        sys.exit("the trl package is not installed")
    paths = sorted(Path(package.origin).parent.rglob("*.jinja"))
    sources = {path.stem: path.read_text(encoding="utf-8") for path in paths}
    tokenizer = make_tokenizer(list(sources.values()), folder)
    with (folder / "cases.jsonl").open("w") as file:
        for name, source in sources.items():
            cases = [run(tokenizer, source, chat, p) for chat in CHATS for p in (False, True)]
            print(json.dumps({"name": name, "source": source, "cases": cases}), file=file)


if __name__ == "__main__":
    main()
