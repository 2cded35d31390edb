"""What the scripts here share: measuring a difference, and printing it beside its limit."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from torch.nn import Module

# A check's name, the difference that it found, and the most that is allowed.
Check = tuple[str, float, float]


class Collector(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


@contextmanager
def complaints() -> Iterator[list[str]]:
    """Gives a list, which afterwards holds what transformers logged and Python warned of."""
    collector = Collector()
    transformers.logging.add_handler(collector)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield collector.messages
    transformers.logging.get_logger().removeHandler(collector)
    for warning in caught:
        print(warning.message)
        collector.messages.append(str(warning.message))


def logits_error(model: Module, ids: list[int], path: Path) -> float:
    with torch.no_grad():
        return (model(torch.tensor([ids])).logits - load_file(path)[path.stem]).abs().max().item()


def report(checks: Iterator[Check]) -> None:
    """Runs the checks, prints a line for each, and exits."""
    transformers.logging.disable_progress_bar()
    failed = False
    for name, difference, limit in checks:
        agrees = difference <= limit
        print(f"  {'ok  ' if agrees else 'FAIL'} {name}: {difference:.2g} (at most {limit:g})")
        failed = failed or not agrees
    sys.exit(failed)
