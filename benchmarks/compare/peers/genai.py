"""Run by OpenVINO's Python, which has none of kvrelay: genai.py FOLDER THREADS [PROPERTY=VALUE ...]

Prints a line once loaded. Then it answers each line's shape with the pipeline's own times for its
forward passes, which leave out sampling. Prompts are random tokens, so none is in its cache.
"""

import json
import sys
from typing import Any

import numpy as np
import openvino
import openvino_genai

_WARM_UP_TOKENS = 512


def seconds(pipeline: Any, streams: int, prompt: int, steps: int) -> dict[str, float]:
    ids = np.random.default_rng().integers(260, 380, (streams, prompt))
    inputs = openvino_genai.TokenizedInputs(
        openvino.Tensor(ids), openvino.Tensor(np.ones_like(ids))
    )
    answer = pipeline.generate(inputs, max_new_tokens=steps + 1, ignore_eos=True, do_sample=False)
    microseconds = answer.perf_metrics.raw_metrics.token_infer_durations
    if [len(microseconds), *map(len, answer.tokens)] != [steps + 1] * (streams + 1):
        raise RuntimeError(
            f"it took {len(microseconds)} passes, and not {steps + 1} for all streams"
        )
    return {"prompt_seconds": microseconds[0] / 1e6, "step_seconds": sum(microseconds[1:]) / 1e6}


def main() -> None:
    folder, threads, *settings = sys.argv[1:]
    properties = dict(setting.split("=") for setting in settings)
    # Otherwise it takes only one thread of two that share a physical core.
    properties |= {"INFERENCE_NUM_THREADS": threads, "ENABLE_HYPER_THREADING": "YES"}
    pipeline = openvino_genai.LLMPipeline(folder, "CPU", **properties)
    print("loaded", flush=True)
    seen = set()
    for line in sys.stdin:
        shape = json.loads(line)
        if line not in seen:  # it compiles kernels for each new shape
            seconds(pipeline, shape["streams"], min(shape["prompt"], _WARM_UP_TOKENS), steps=2)
            seen.add(line)
        print(json.dumps(seconds(pipeline, **shape)), flush=True)


if __name__ == "__main__":
    main()
