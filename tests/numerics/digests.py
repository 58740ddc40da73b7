"""Digests of all that a bundle computes, in a process that may stand for another CPU.

`python -m tests.numerics.digests CASES.json` prints them as JSON. It needs only what users install.
"""

import hashlib
import io
import json
import sys
from itertools import count
from pathlib import Path

import numpy as np
from PIL import Image as Pillow

from benchmarks.logits import prompt_logits
from kvrelay.core.bundle import Bundle
from kvrelay.core.cache_layout import KVDType
from kvrelay.core.encoding import Sequences
from kvrelay.core.job import Job, PlacedImage, Prompt, TokenRange
from kvrelay.core.request import Chat, Detail, Image, Message
from kvrelay.core.sampling import Sampling
from kvrelay.engine import self_test
from kvrelay.engine.encoding import EncodingEngine
from kvrelay.engine.engine import Engine
from kvrelay.engine.settings import EngineSettings
from kvrelay.hub.served_adapters import resolve_adapter
from kvrelay.kernels.isa import ISA
from kvrelay.prompt.prompter import Prompter

IDS = tuple(10 + index * index * 7 % 241 for index in range(150))
SAMPLINGS = (
    Sampling(seed=1, temperature=0.8, top_p=0.9, repetition_penalty=1.1, frequency_penalty=0.3),
    Sampling(seed=2, temperature=1.7, top_k=40, top_p=0.95, min_p=0.01),
    Sampling(seed=3),
)


def picture(width, height):
    levels = hashlib.shake_128(b"picture").digest(3 * width * height)
    Pillow.frombytes("RGB", (width, height), levels).save(file := io.BytesIO(), "PNG")
    return Image(file.getvalue(), Detail.HIGH)


def digest_of(path, kv_dtype=None, adapter=None):
    """The digests of the weights as they were exported, and of what was computed from them."""
    bundle, digest = Bundle.open(Path(path)), hashlib.sha256()
    for result in _vectors(bundle) if bundle.config.encoder else _logits(bundle, kv_dtype, adapter):
        assert np.isfinite(result).all() and np.ptp(result) > 0
        digest.update(np.asarray(result).tobytes())
    return f"{bundle.stored_weights} {digest.hexdigest()[:16]}"


def _logits(bundle, kv_dtype, adapter):
    """Those of a prompt, and then sampled tokens and their log probabilities."""
    adapters = (resolve_adapter("tuned", adapter, bundle),) if adapter else ()
    dtype = kv_dtype and KVDType(kv_dtype)
    settings = EngineSettings(threads=1, kv_dtype=dtype, adapters=adapters, speculate=False)
    engine = Engine.load(bundle, settings)
    assert engine.numerics.split()[1] == f"weights-{bundle.stored_weights}", engine.numerics
    prompt = _with_images(bundle) if bundle.config.vision else Prompt(IDS)
    prompt = Prompt(prompt.token_ids, prompt.images, adapter=adapters[0].digest if adapter else "")
    yield prompt_logits(engine, prompt).numpy()
    for sampling in SAMPLINGS:
        tokens = engine.generate(Job(prompt, sampling, 6, logprobs=3))
        yield np.array([(it.id, it.logprobs.chosen, *sum(it.logprobs.top, ())) for it in tokens])


def _with_images(bundle):
    """The text's tokens are fixed, since the tiny tokenizers are trained anew for each run."""
    chat = Chat((Message("user", (picture(150, 50), picture(37, 61), "Compare")),))
    ids, images = list(IDS[:5]), []
    for image in Prompter.from_bundle(bundle).prompt(chat).images:
        length = image.spans[0].length
        starts = zip(count(len(ids), length), image.spans)
        images.append(PlacedImage(image.image, tuple(TokenRange(at, length) for at, _ in starts)))
        ids += [IDS[0]] * (length * len(image.spans) + 1)
    return Prompt((*ids, *IDS[:80]), tuple(images))


def _vectors(bundle):
    encoder = EncodingEngine(bundle, EngineSettings(threads=1))._encoder
    for lengths in [3, 5], [17, 100, 33]:
        tokens = np.array([(each, 0) for each in IDS[: sum(lengths)]], np.int32)
        yield encoder.encode([Sequences(tokens, lengths)])


def main():
    cases = json.loads(Path(sys.argv[1]).read_bytes())
    found = {"digests": {name: digest_of(**arguments) for name, arguments in cases.items()}}
    found["known answers"] = {check: self_test.answer(check) for check in self_test.KNOWN_ANSWERS}
    print(json.dumps(found | {"instruction set": ISA.name}))


if __name__ == "__main__":
    main()
