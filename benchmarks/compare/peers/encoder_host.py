"""Run by the peers' Python, which has none of kvrelay: encoder_host.py ENCODER

ENCODER is an `Encoder` in JSON. Prints a line once ready. Then each line has a `setting` and
`jobs`, each a list of texts' tokens. It is answered with each job's `seconds`, and all their
`vectors`. Sorting, batching and padding come before the clock starts.
"""

import base64
import ctypes
import json
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

Texts = list[list[int]]
# Prepares a batch. Its step is given the number of the stream that it runs on.
Engine = Callable[[Texts], Callable[[int], np.ndarray]]

_LLAMA_TEXTS = 256  # the most that llama.cpp takes in a batch
_LLAMA_TOKENS = 2048


@dataclass(frozen=True)
class Encoder:
    engine: str
    file: str
    threads: int
    mean: bool  # or else a text's vector is that of its first token
    padding: int
    library: str = ""  # llama_encoder.c, compiled


def padded(encoder: Encoder, hidden_states: Callable[[int, dict[str, Any]], Any]) -> Engine:
    def prepare(texts: Texts) -> Callable[[int], np.ndarray]:
        lengths = np.array([[len(text)] for text in texts])
        mask = np.arange(lengths.max()) < lengths
        ids = np.full(mask.shape, encoder.padding)
        ids[mask] = np.concatenate(texts)
        inputs = {"input_ids": ids, "attention_mask": mask.astype(np.int64)}
        shares = (mask / lengths).astype(np.float32)[:, None]

        def step(stream: int) -> np.ndarray:
            hidden = hidden_states(stream, inputs)
            return (shares @ hidden)[:, 0] if encoder.mean else hidden[:, 0].copy()

        return step

    return prepare


def open_openvino(encoder: Encoder, streams: int, option: str) -> Engine:
    import openvino

    properties = dict(each.split("=") for each in option.split())
    properties |= {
        "PERFORMANCE_HINT": "THROUGHPUT" if streams > 1 else "LATENCY",
        "NUM_STREAMS": str(streams),
        "INFERENCE_NUM_THREADS": str(encoder.threads),
        # Otherwise it takes only one thread of two that share a physical core.
        "ENABLE_HYPER_THREADING": "YES",
    }
    model = openvino.Core().compile_model(encoder.file, "CPU", properties)
    requests = [model.create_infer_request() for _ in range(streams)]

    def hidden_states(stream: int, inputs: dict[str, Any]) -> Any:
        return requests[stream].infer(inputs, share_inputs=True, share_outputs=True)[0]

    seen = set()

    def prepare(texts: Texts) -> Callable[[int], np.ndarray]:
        step = padded(encoder, hidden_states)(texts)
        # Each stream compiles kernels for each new shape. A long job would soon have seen them all.
        if (shape := (len(texts), max(map(len, texts)))) not in seen:
            seen.add(shape)
            with ThreadPoolExecutor(streams) as pool:
                list(pool.map(step, range(streams)))
        return step

    return prepare


def open_onnx_runtime(encoder: Encoder, streams: int, option: str) -> Engine:
    import onnxruntime  # type: ignore[import-not-found]

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = encoder.threads // streams
    session = onnxruntime.InferenceSession(encoder.file, options, ["CPUExecutionProvider"])
    return padded(encoder, lambda stream, inputs: session.run(None, inputs)[0])


def open_llama_cpp(encoder: Encoder, streams: int, option: str) -> Engine:
    library = ctypes.CDLL(encoder.library)
    library.open_encoder.restype = ctypes.c_void_p
    settings = encoder.threads // streams, _LLAMA_TOKENS, _LLAMA_TEXTS, encoder.mean
    contexts = [
        ctypes.c_void_p(library.open_encoder(encoder.file.encode(), *settings, option == "-fa on"))
        for _ in range(streams)
    ]
    if not all(contexts):
        raise RuntimeError(f"llama.cpp did not load {encoder.file}")

    def prepare(texts: Texts) -> Callable[[int], np.ndarray]:
        tokens = np.concatenate(texts, dtype=np.int32)
        lengths = np.array(list(map(len, texts)), np.int32)
        vectors = np.empty((len(texts), library.width(contexts[0])), np.float32)

        def step(stream: int) -> np.ndarray:
            arguments = tokens.ctypes, lengths.ctypes, len(texts), vectors.ctypes
            if error := library.encode(contexts[stream], *arguments):
                raise RuntimeError(f"llama.cpp failed with status {error}")
            return vectors

        return step

    for context in contexts:
        weakref.finalize(prepare, library.close_encoder, context)
    return prepare


ENGINES = {
    "OpenVINO": open_openvino,
    "ONNX Runtime": open_onnx_runtime,
    "llama.cpp": open_llama_cpp,
}


@lru_cache(maxsize=3)  # a row's three measures can each have their own
def load(encoder: Encoder, streams: int, option: str) -> Engine:
    return ENGINES[encoder.engine](encoder, streams, option)


def batches(texts: Texts, tokens: int) -> Iterator[list[int]]:
    """The texts' indices, longest first. A batch has at most `tokens` with padding, or one text."""
    order = sorted(range(len(texts)), key=lambda index: -len(texts[index]))
    while order:
        count = min(max(1, tokens // len(texts[order[0]])), _LLAMA_TEXTS)
        yield order[:count]
        order = order[count:]


def run(engine: Engine, texts: Texts, streams: int, tokens: int) -> tuple[float, np.ndarray]:
    indices = list(batches(texts, tokens))
    waiting = iter([(each, engine([texts[index] for index in each])) for each in indices])
    vectors: dict[int, np.ndarray] = {}

    def drain(stream: int) -> None:
        for each, step in waiting:
            vectors.update(zip(each, step(stream), strict=True))

    with ThreadPoolExecutor(streams) as pool:
        began = time.perf_counter()
        others = [pool.submit(drain, stream) for stream in range(1, streams)]
        drain(0)
        for other in others:
            other.result()
        seconds = time.perf_counter() - began
    return seconds, np.stack([vectors[index] for index in range(len(texts))])


def main() -> None:
    encoder = Encoder(**json.loads(sys.argv[1]))
    print("ready", flush=True)
    for line in sys.stdin:
        asked = json.loads(line)
        setting = asked["setting"]
        engine = load(encoder, setting["streams"], setting["option"])
        timed = partial(run, engine, streams=setting["streams"], tokens=setting["batch_tokens"])
        seconds, vectors = zip(*map(timed, asked["jobs"]), strict=True)
        packed = base64.b64encode(np.concatenate(vectors, dtype=np.float32).tobytes()).decode()
        print(json.dumps({"seconds": seconds, "vectors": packed}), flush=True)


if __name__ == "__main__":
    main()
