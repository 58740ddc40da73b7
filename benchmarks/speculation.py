"""Speculation on against off in one engine, with no server, on text that repeats and that does not.

Answers are greedy, and each round has other prompts. Every answer starts with a speculator that has
timed nothing, which is its worst case. "Priced as dense" is a speculator that is not told of the
model's experts. A rate is over the steps in which every stream is running, and is the better
of two runs, since other work can only slow one.
"""

import argparse
import statistics
import time
import tomllib
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from kvrelay.core.config import TextConfig
from kvrelay.core.job import Job, Token
from kvrelay.core.layers import CrossAttentionLayer
from kvrelay.core.request import Chat, Message, Request
from kvrelay.core.sampling import Sampling
from kvrelay.engine.engine import Engine
from kvrelay.engine.sequence import Sequence, SequenceStatus
from kvrelay.engine.settings import EngineSettings
from kvrelay.engine.speculation.speculator import Speculator
from kvrelay.hub.bundle_cache import resolve_bundle
from kvrelay.prompt.prompter import Prompter

PROMPTS = tomllib.loads((Path(__file__).parent / "compare/rows/speculation.toml").read_text())
TASKS = {
    "Free prose": PROMPTS["prose"],
    "Editing": [f"{each['edit']}\n\n{each['text']}" for each in PROMPTS["passages"]],
    "Copying": [f"Repeat this text exactly.\n\n{each['text']}" for each in PROMPTS["passages"]],
}


def run(engine: Engine, jobs: list[Job], text: TextConfig | None) -> tuple[float, list[list[int]]]:
    """Tokens a second, and each stream's tokens, with a speculator for `text` or with none."""
    engine.speculator = Speculator(text, engine.cache, engine.context, None) if text else None
    with ExitStack() as stack:
        streams: dict[Sequence, list[int]] = {
            stack.enter_context(engine.hold(job)): [] for job in jobs
        }
        for each in streams:
            each.status = SequenceStatus.PREFILLING
        while any(each.num_uncomputed_tokens for each in streams):
            engine.step()
        for each in streams:
            each.status = SequenceStatus.GENERATING
        engine.step()  # a first token needs no forward pass
        start = time.perf_counter()
        while all(each.status is SequenceStatus.GENERATING for each in streams):
            for sequence, event in engine.step() or ():
                streams[sequence] += [event.id] if isinstance(event, Token) else []
        seconds = time.perf_counter() - start
    return sum(map(len, streams.values())) / seconds, [*streams.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=80)
    arguments = parser.parse_args()
    bundle = resolve_bundle(arguments.model, None)
    engine = Engine.load(bundle, EngineSettings(threads=arguments.threads))
    prompter, text = Prompter.from_bundle(bundle), bundle.config.text
    own = (each for each in text.layers if not isinstance(each, CrossAttentionLayer))
    dense = replace(text, layers=tuple(replace(each, experts=None) for each in own))

    def job(prompt: str) -> Job:
        chat = Chat((Message("user", (prompt,)),))
        return prompter.resolve(Request(chat, Sampling(temperature=0), arguments.tokens))

    print("| Text | Streams | Off, tokens/s | On | Range | Priced as dense |\n" + "|---" * 6 + "|")
    for streams in arguments.streams:
        for title, prompts in TASKS.items():
            rounds = []
            for number in range(arguments.rounds):
                jobs = [job(prompts[(number + at) % len(prompts)]) for at in range(streams)]
                rates, tokens = zip(
                    *(run(engine, jobs, it) for it in (None, text, dense) * 2), strict=True
                )
                for one, other in zip(tokens[0], tokens[1], strict=True):
                    assert one[: len(other)] == other[: len(one)], "speculation changed a token"
                off, on, other = map(max, rates[:3], rates[3:])
                rounds.append((off, on / off, other / off))
            offs, ratios, as_dense = zip(*rounds, strict=True)
            off, ratio, other = map(statistics.median, (offs, ratios, as_dense))
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            cells = title, streams, f"{off:.0f}", f"{ratio:.2f}x", spread, f"{other:.2f}x"
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
