"""What a release was asked when it was recorded, and what later code is asked again."""

import json
from dataclasses import dataclass
from pathlib import Path

from kvrelay.runner import Chat, GenerationConfig, Image, Message

FOLDER = Path(__file__).parent
# Programs are held to the latest release alone. Stored files are held to every one.
LATEST = FOLDER / "401406e"
SENTENCE = "Once upon a time there was a little cat that lived in a red house. "
# Each is forced in turn, so that a rounding that changes the likeliest token changes no input.
FORCED = (101, 7, 350, 42, 233, 180)
SEEING = ("smolvlm", "llava", "mllama", "qwen3_5", "qwen3_vl")


@dataclass(frozen=True)
class Case:
    """A tiny model's bundle, and a KV file of its chat."""

    release: str
    family: str
    backend: str
    quantization: str | None = None
    sentences: int = 4

    @property
    def name(self):
        return "-".join(filter(None, (self.family, self.backend, self.quantization)))

    def __str__(self):
        return f"{self.release}-{self.name}"

    @property
    def bundle(self):
        return FOLDER / self.release / "bundles" / self.name

    @property
    def kv_file(self):
        return FOLDER / self.release / "kv" / f"{self.name}.safetensors"

    @property
    def results(self):
        return json.loads((FOLDER / self.release / "results.json").read_text())[self.name]

    @property
    def chat(self):
        picture = FOLDER / self.release / "picture.png"
        images = [Image(picture.read_bytes())] if self.family in SEEING else []
        return Chat((Message("user", ("Look: ", *images, SENTENCE * self.sentences)),))


CASES = (
    # Bundle format 1, and KV file 1.
    Case("ec6b133", "llama3", "eager"),
    Case("ec6b133", "llama3", "exported"),
    Case("ec6b133", "llama3", "executorch"),
    Case("ec6b133", "smolvlm", "executorch"),
    Case("ec6b133", "llava", "executorch"),
    Case("ec6b133", "mllama", "executorch"),
    # Format 1 with the places of its weights, and then format 2.
    Case("401406e", "llama", "executorch"),
    Case("401406e", "gemma4", "executorch"),
    Case("401406e", "mllama", "eager"),
    Case("401406e", "phi3", "executorch", sentences=1),  # within LongRoPE's original context
    # Format 3, around a config of format 1 and of format 2.
    Case("401406e", "llama", "executorch", "int4"),
    Case("401406e", "qwen2", "executorch", "int4"),
    # Format 4. The recurrent models' KV files have format 2.
    Case("401406e", "qwen3_5", "executorch"),
    Case("401406e", "lfm2", "executorch", "int4"),
    Case("401406e", "qwen3_vl", "eager"),
)


def forced_logprobs(runner):
    """From the runner's position on: each forced token's, followed by the three highest."""
    rows = []
    for token in FORCED:
        config = GenerationConfig(
            max_new_tokens=1, temperature=0, logit_bias={token: 100}, logprobs=3
        )
        (position,) = runner.generate(config=config).logprobs
        rows.append([position.chosen, *(logprob for _, logprob in position.top)])
    return rows
