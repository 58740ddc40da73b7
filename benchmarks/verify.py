"""How much faster `kvrelay verify` checks an answer than `kvrelay serve` generates it.

Each answer is free prose, generated alone and verified alone. Generating is timed from the request
to the reply, on a running server. Verifying is timed from reading the line to its result, in a new
process, and again as the whole command. Each time is the median over the prompts. The server has
stopped before any answer is verified. "Prefill alone" is the server's time for a prompt of as many
tokens. Verifying cannot beat that, since it also runs the head and the sampler at every position.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import httpx

from benchmarks.serving import served

_PROMPTS = (
    "Write a long story about a lighthouse keeper who finds a map.",
    "Write a long essay on how railways changed the way that people live.",
    "Describe in detail a walk through a market town on a winter morning.",
    "Write a long letter to a friend about a year spent learning to sail.",
    "Explain at length why forests matter, for a curious child.",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--temperatures", type=float, nargs="+", default=[0, 0.7, 1])
    parser.add_argument("--tokens", type=int, default=500)
    parser.add_argument("--prompts", type=int, default=len(_PROMPTS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--speculate", choices=["auto", "off"], default="auto", help="the server's")
    arguments = parser.parse_args()
    threads = f"--threads={arguments.threads}"
    flags = "--prefill=0", f"--speculate={arguments.speculate}"
    with served(arguments.model, arguments.threads, *flags) as server:
        url = f"http://127.0.0.1:{server['http_port']}"
        _generate(url, "Hello.", 1, 8)  # so that no timed request is the server's first
        answers = {
            it: [_generate(url, p, it, arguments.tokens) for p in _PROMPTS[: arguments.prompts]]
            for it in arguments.temperatures
        }
    titles = "Generating | Prefill alone | Verifying | Ratio | Range | With start-up | Ratio"
    print(f"| Temperature | {titles} |\n" + "|---" * 8 + "|")
    for temperature, each in answers.items():
        generating, prefill, lines = zip(*each, strict=True)
        alone, whole = zip(*(_verify(it, arguments.model, threads) for it in lines), strict=True)
        ratios = [slow / fast for slow, fast in zip(generating, alone, strict=True)]
        slow, least, fast, command = map(statistics.median, (generating, prefill, alone, whole))
        cells = (
            *(f"{temperature:g}", f"{slow:.2f} s", f"{least:.2f} s", f"{fast:.2f} s"),
            *(f"{statistics.median(ratios):.1f}x", f"{min(ratios):.1f} to {max(ratios):.1f}"),
            *(f"{command:.1f} s", f"{slow / command:.1f}x"),
        )
        print(f"| {' | '.join(cells)} |", flush=True)


def _generate(url: str, prompt: str, temperature: float, tokens: int) -> tuple[float, float, str]:
    """The seconds for one answer and for a prompt of the same total length, and the saved line."""
    request = {"messages": [{"role": "user", "content": prompt}], "temperature": temperature}
    request |= {"seed": 1, "min_tokens": tokens, "max_tokens": tokens, "cache_prompt": False}
    seconds, reply = _post(f"{url}/v1/chat/completions", request)
    ids = list(range(1000, 1000 + reply["usage"]["total_tokens"]))
    as_prompt = {"prompt": ids, "max_tokens": 1, "cache_prompt": False}
    prefill, _ = _post(f"{url}/v1/completions", as_prompt)
    return seconds, prefill, json.dumps({"request": request, "response": reply})


def _post(url: str, body: dict[str, Any]) -> tuple[float, Any]:
    with httpx.Client(trust_env=False, timeout=None) as client:
        began = time.perf_counter()
        reply = client.post(url, json=body).raise_for_status()
        return time.perf_counter() - began, reply.json()


def _verify(line: str, model: str, *flags: str) -> tuple[float, float]:
    """The seconds that the command reports for its work, and those of the whole process."""
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "answers.jsonl")).write_text(line)
        command = sys.executable, "-m", "kvrelay.cli", "verify", str(file), "--model", model
        began = time.perf_counter()
        result = subprocess.run([*command, *flags], capture_output=True, text=True, check=False)
        whole = time.perf_counter() - began
    if result.returncode or not (reported := re.search(r"in ([\d.]+) s\.$", result.stderr)):
        raise SystemExit(f"the answer was not verified:\n{result.stdout}{result.stderr}")
    return float(reported[1]), whole


if __name__ == "__main__":
    main()
