"""What a release was asked when it was recorded, and what later code is asked again."""

import json
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from kvrelay.core.bundle import BackendName, Bundle
from kvrelay.core.request import Request
from kvrelay.core.sampling import Sampling
from kvrelay.export.exporter import export_bundle
from kvrelay.export.options import ExportOptions
from kvrelay.models.families import family_named
from kvrelay.prompt.prompter import Prompter
from kvrelay.rpc.worker_messages import decode_request
from kvrelay.runner import Chat, GenerationConfig, Image, Message

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))
TEXT = "Once upon a time there was a little cat that lived in a red house. " * 4
# Each is forced in turn, so that a rounding that changes the likeliest token changes no input.
FORCED = (101, 7, 350, 42, 233, 180)
# New exports that differ from a release's on purpose, in their config alone. ec6b133 followed
# transformers 5 where it departs from Meta's Llama 3.2 Vision: it tapped the outputs of vision
# layers and not their inputs, and let text attend to an image that comes after it.
CORRECTED = {("ec6b133", "mllama-eager"), ("ec6b133", "mllama-executorch")}


@dataclass(frozen=True)
class Case:
    """`stored` keeps the bundle and a KV file. Of the others only the results are kept."""

    family: str
    backend: str
    stored: bool = False
    text_only: bool = False

    def __str__(self):
        return f"{self.family}-{self.backend}" + "-text" * self.text_only

    @property
    def options(self):
        return ExportOptions(BackendName(self.backend), text_only=self.text_only)

    def export(self, release, out):
        return export_bundle(str(release / "models" / self.family), out, self.options)

    def export_as_released(self, release, out):
        """The bundle that the release wrote, also where a new export is CORRECTED."""
        if (release.name, str(self)) not in CORRECTED:
            return self.export(release, out)
        config = Bundle.open(release / "bundles" / f"{self.family}-executorch").config
        released = family_named(config.family), config
        with mock.patch("kvrelay.export.source.read_config", return_value=released):
            return self.export(release, out)

    def chat(self, release):
        sees = self.family != "llama3" and not self.text_only
        images = [Image((release / "picture.png").read_bytes())] if sees else []
        return Chat((Message("user", ("Look: ", *images, TEXT)),))


CASES = (
    Case("llama3", "eager", stored=True),
    Case("llama3", "exported", stored=True),
    Case("llama3", "executorch", stored=True),
    Case("smolvlm", "executorch", stored=True),
    Case("llava", "executorch", stored=True),
    Case("mllama", "executorch", stored=True),
    Case("smolvlm", "eager"),
    Case("llava", "eager"),
    Case("mllama", "eager"),
    Case("llava", "eager", text_only=True),
    Case("mllama", "eager", text_only=True),
)
# Its handoff has both regions of KV, and a mask.
WIRE = Case("mllama", "eager")


def results_of(release):
    return json.loads((release / "results.json").read_text())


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


def gateway_request(release, bundle):
    """What a gateway sends a decode worker. Some options are set, and some keep their defaults."""
    sampling = Sampling(temperature=0.9, top_k=40, seed=7, frequency_penalty=0.5, logit_bias={9: 2})
    request = Request(WIRE.chat(release), sampling, 8, logprobs=1, cache_salt="tenant")
    return decode_request(Prompter.from_bundle(bundle).resolve(request), bundle.fingerprint)
