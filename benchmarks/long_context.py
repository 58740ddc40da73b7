"""Time and memory for a long prompt across the split, and whether a fact planted in it is found.

    python -m benchmarks.long_context [MODEL] [--tokens 3200 16000 32000]

The prompt is prose.txt's sentences, shuffled again and again, with the fact in the middle. Each
length gets a fresh cluster, whose two workers take turns on the cores. Memory is each worker's
peak resident size, loading included.
"""

import argparse
import random
import re
import time
from pathlib import Path

from benchmarks.compare.machine import peak_resident_bytes
from benchmarks.serving import served
from kvrelay.client import Client

PROSE = Path(__file__).with_name("prose.txt")
CODE = "48213"
FACT = f"The secret code of the harbour vault is {CODE}."
QUESTION = "What is the secret code of the harbour vault?"
ANSWER_TOKENS = 48


def haystack(client: Client, tokens: int) -> str:
    """A question about a text, of at least this many tokens and at most a sentence more."""
    sentences = re.split(r"(?<=\.)\s+", PROSE.read_text(encoding="utf-8").strip())
    lengths = {each: len(client.tokenize(f" {each}", raw=True)) for each in sentences}
    shuffler, text, count = random.Random(0), [], 0
    while count < tokens:
        for sentence in shuffler.sample(sentences, len(sentences)):
            if count < tokens:
                text.append(sentence)
                count += lengths[sentence]
    text.insert(len(text) // 2, FACT)
    return f"{' '.join(text)}\n\n{QUESTION}"


def measure(client: Client, tokens: int) -> list[str]:
    prompt, started = haystack(client, tokens), time.perf_counter()
    with client.stream(prompt, temperature=0, max_tokens=ANSWER_TOKENS, ignore_eos=True) as stream:
        next(stream)
        first = time.perf_counter()
        list(stream)
    rate, answer = (ANSWER_TOKENS - 1) / (time.perf_counter() - first), stream.answer
    peaks = {worker.role: peak_resident_bytes(worker.pid) for worker in client.status()}
    return [
        f"{answer.stats.prompt_tokens:,}",
        f"{first - started:.0f} s",
        f"{rate:.1f} tokens/s",
        *(
            f"{size / 1e6:,.0f} MB"
            for size in (answer.stats.kv_bytes, peaks["prefill"], peaks["decode"])
        ),
        "yes" if CODE in answer.text else "no",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--tokens", nargs="+", type=int, default=[3200, 16000, 32000])
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    print("| Prompt | First token | Then | KV relayed | Prefill worker | Decode worker | Found |")
    print("|---|---|---|---|---|---|---|")
    for tokens in arguments.tokens:
        with (
            served(arguments.model, arguments.threads) as facts,
            Client(facts["address"]) as client,
        ):
            print(f"| {' | '.join(measure(client, tokens))} |", flush=True)


if __name__ == "__main__":
    main()
