"""The logits at every position of a prompt, for comparing one backend with another."""

from dataclasses import replace

import torch

from kvrelay.core.job import Job, Prompt
from kvrelay.engine.engine import Engine


def prompt_logits(engine: Engine, prompt: Prompt, chunk_size: int = 128) -> torch.Tensor:
    """[positions, vocabulary], computed afresh: the prefix cache is neither read nor filled."""
    rows = []
    with engine.hold(Job(replace(prompt, cache_salt="\0scoring"))) as sequence:
        while sequence.needs_images:
            engine.images.advance(sequence)
        while count := min(sequence.unfilled, chunk_size):
            segment = replace(engine.text.segment(sequence, count), outputs=count)
            rows.append(engine.decoder.logits(engine.decoder.forward([segment])))
            sequence.filled += count
    return torch.cat(rows)
