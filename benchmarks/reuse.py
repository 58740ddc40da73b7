"""What is saved by computing a prompt once: among simultaneous requests, and from the disk tier.

    python -m benchmarks.reuse [MODEL] [--pairs 5]

Eight questions about one document go at once to two decode workers, with and without a prefill
worker. What is counted is the positions that all workers computed.

For the disk, two clusters of one colocated worker take new prompts in turn, one with --kv-disk and
one without. Then the first is restarted, its files are dropped from the page cache, and it gets
the same prompts again.
"""

import argparse
import os
import secrets
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import httpx
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.long_context import haystack
from benchmarks.serving import served
from kvrelay.client import Client

_METRICS_PORT = 19_400
_QUESTIONS = 8


def simultaneous(model: str, prefill: int) -> str:
    flags = f"--prefill={prefill}", "--decode=2", f"--worker-metrics-port={_METRICS_PORT}"
    with served(model, 1, *flags) as facts, Client(facts["address"]) as client:
        document = haystack(client, 2000)

        def ask(number: int) -> int:
            question = f"{document}\nAlso give word number {number} of the text."
            return client.generate(question, max_tokens=8).stats.prompt_tokens

        with ThreadPoolExecutor(_QUESTIONS) as pool:
            list(pool.map(ask, range(_QUESTIONS)))
        length = len(client.tokenize(document, raw=True))
        computed = sum(_computed(_METRICS_PORT + index) for index in range(prefill + 2))
    return f"{computed:,.0f} positions for {length:,} tokens: {computed / length:.2f}x"


def disk(model: str, threads: int, pairs: int, folder: Path) -> list[str]:
    with_disk = "--prefill=0", f"--kv-disk={folder}"
    salts = [secrets.token_hex() for _ in range(pairs)]
    with (
        served(model, threads, *with_disk) as writing,
        served(model, threads, "--prefill=0") as plain,
    ):
        with Client(plain["address"]) as client:
            prompt = haystack(client, 4000)
        times: dict[str, list[float]] = {writing["address"]: [], plain["address"]: []}
        for turn, salt in enumerate(salts):
            for address in list(times)[:: -1 if turn % 2 else 1]:
                times[address].append(_first_token(address, prompt, salt))
    written, cold = times.values()
    _drop_from_page_cache(folder)
    with served(model, threads, *with_disk) as restarted:
        read = [_first_token(restarted["address"], prompt, salt) for salt in salts]
    return [
        f"cold: {median(cold):.2f} s",
        f"cold, writing to disk: {median(written):.2f} s, {_ratios(written, cold)} as long",
        f"from disk: {median(read):.2f} s, {_ratios(cold, read)} sooner",
    ]


def _first_token(address: str, prompt: str, salt: str) -> float:
    with Client(address) as client:
        client.model_info()  # connects
        began = time.perf_counter()
        client.generate(prompt, max_tokens=1, cache_salt=salt)
        return time.perf_counter() - began


def _ratios(above: list[float], below: list[float]) -> str:
    ratios = [a / b for a, b in zip(above, below, strict=True)]
    return f"{median(ratios):.3g}x ({min(ratios):.3g} to {max(ratios):.3g})"


def _computed(port: int) -> float:
    text = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
    families = {family.name: family for family in text_string_to_metric_families(text)}
    return families["kvrelay_computed_positions"].samples[0].value


def _drop_from_page_cache(folder: Path) -> None:
    for path in folder.rglob("*.kv"):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    for name, prefill in ("split", 1), ("colocated", 0):
        print(f"eight questions, {name}: {simultaneous(arguments.model, prefill)}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        print("\n".join(disk(arguments.model, arguments.threads, arguments.pairs, Path(folder))))


if __name__ == "__main__":
    main()
