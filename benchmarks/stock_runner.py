"""kvrelay's TextLLMRunner against ExecuTorch's own, in turn in one process on one thread pool.

The stock program is the same model from ExecuTorch's export_llama, with a context above 600 and
an end-of-sequence id that it never generates. Both get the same prompt of about 512 tokens, and
are timed by their token callbacks. Speculation is off.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from kvrelay.backends.executorch_runtime import register_llm_operators
from kvrelay.runner import GenerationConfig, TextLLMRunner

PROMPT = Path(__file__).with_name("prose.txt").read_text(encoding="utf-8")[:2400]
NEW_TOKENS = 49


def rates(runner: Any, generate: Callable[..., Any], prompt_tokens: int) -> tuple[float, float]:
    runner.reset()
    times: list[float] = []
    start = time.perf_counter()
    generate(lambda piece: times.append(time.perf_counter()))
    if len(times) < NEW_TOKENS // 2:
        raise RuntimeError(f"the answer ended after {len(times)} pieces, too soon to time")
    return prompt_tokens / (times[0] - start), (len(times) - 1) / (times[-1] - times[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the stock .pte")
    parser.add_argument("tokenizer", help="its tokenizer.json")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()

    ours = TextLLMRunner(arguments.model, threads=arguments.threads, speculate=False)
    prompt_tokens = ours.prefill(PROMPT)  # also sizes the pool, before the stock program loads
    register_llm_operators()
    from executorch.extension.llm import runner as executorch

    stock = executorch.TextLLMRunner(arguments.program, arguments.tokenizer)
    settings: dict[str, Any] = {"echo": False, "temperature": 0, "max_new_tokens": NEW_TOKENS}
    sides = {
        "kvrelay": (ours, GenerationConfig(**settings, ignore_eos=True)),
        "stock": (stock, executorch.GenerationConfig(**settings)),
    }
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in sides}
    for _ in range(1 + arguments.runs):
        for name, (runner, config) in sides.items():
            generate = partial(runner.generate, PROMPT, config)
            results[name].append(rates(runner, generate, prompt_tokens))
    print(f"\n| Runner | Prefill of {prompt_tokens}, tokens/s | Decode |\n|---|---|---|")
    for name, (_warm_up, *runs) in results.items():
        medians = (f"{statistics.median(column):.0f}" for column in zip(*runs, strict=True))
        print(f"| {name} | {' | '.join(medians)} |")


if __name__ == "__main__":
    main()
