"""A bundle's mean KL divergence from the log probabilities that llama-perplexity has stored.

`llama-perplexity --kl-divergence-base FILE` cuts a text into windows, and stores their tokens and
the model's log probabilities over the second half of each. A bundle is given the same tokens and
scored by that program's rule, so its figure can stand beside that of `--kl-divergence`.
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from benchmarks.logits import prompt_logits
from kvrelay.core.bundle import Bundle
from kvrelay.core.errors import KvrelayError
from kvrelay.core.job import Prompt
from kvrelay.engine.engine import Engine
from kvrelay.engine.settings import EngineSettings

_MAGIC = b"_logits_"
_LEAST_LOG_PROBABILITY = -16  # the file keeps no lower ones


def stored_windows(reference: Path) -> Iterator[tuple[tuple[int, ...], torch.Tensor]]:
    """Each window's tokens, and the log probabilities at its middle to its last but one."""
    with reference.open("rb") as file:
        if file.read(len(_MAGIC)) != _MAGIC:
            raise KvrelayError(f"{reference} was not written by llama-perplexity")
        length, vocabulary, count = map(int, np.fromfile(file, "<i4", 3))
        windows = np.fromfile(file, "<i4", count * length).reshape(count, length)
        for tokens in windows:
            rows = np.fromfile(file, _position(vocabulary), length - 1 - length // 2)
            expected = rows["least"] + rows["scale"] * rows["steps"][:, :vocabulary]
            yield tuple(tokens.tolist()), torch.from_numpy(expected)


def store_windows(
    out: Path, windows: Sequence[Sequence[int]], logits: Sequence[torch.Tensor]
) -> None:
    """Writes what `stored_windows` reads. Each window's logits are [token, vocabulary]."""
    length, vocabulary = logits[0].shape
    with out.open("wb") as file:
        file.write(_MAGIC)
        np.array([length, vocabulary, len(windows)], "<i4").tofile(file)
        np.array(windows, "<i4").tofile(file)
        for each in logits:
            expected = each[length // 2 : -1].log_softmax(-1).numpy()
            rows = np.zeros(len(expected), _position(vocabulary))
            rows["least"] = expected.max(-1, keepdims=True) + _LEAST_LOG_PROBABILITY
            rows["scale"] = -_LEAST_LOG_PROBABILITY / np.iinfo(np.uint16).max
            steps = (expected - rows["least"]).clip(0) / rows["scale"]
            rows["steps"][:, :vocabulary] = np.rint(steps)
            rows.tofile(file)


def _position(vocabulary: int) -> np.dtype[np.void]:
    padded = vocabulary + vocabulary % 2
    return np.dtype([("scale", "<f4", 1), ("least", "<f4", 1), ("steps", "<u2", padded)])


def window_kl(expected: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    """`logits` has a row for each of the window's tokens."""
    actual = logits[len(logits) // 2 : -1].float().log_softmax(-1)
    terms = expected.exp() * (expected - actual)
    return terms.where(expected > _LEAST_LOG_PROBABILITY, 0).sum(-1)


def mean_kl(engine: Engine, reference: Path) -> float:
    rows = [
        window_kl(expected, prompt_logits(engine, Prompt(tokens)))
        for tokens, expected in stored_windows(reference)
    ]
    return float(torch.cat(rows).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("references", type=Path, nargs="+", help="a figure is printed for each")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    settings = EngineSettings(threads=arguments.threads, speculate=False)
    engine = Engine.load(Bundle.open(arguments.bundle), settings)
    for reference in arguments.references:
        print(f"{mean_kl(engine, reference):.6f}", flush=True)


if __name__ == "__main__":
    main()
