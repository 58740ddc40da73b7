"""Seeded requests that between them use all the state a failover has to rebuild."""

import random
from dataclasses import dataclass

from kvrelay.client import Image
from tests.support.pictures import encoded, noise

_WORDS = (
    "the river carried a small boat past old mills and green fields while two children counted "
    "birds under a grey bridge until evening came with rain over the quiet harbour town"
)
_PICTURES = 12


@dataclass(frozen=True)
class Request:
    prompt: str
    options: dict

    def send(self, client, salt):
        """Runs with different salts share no cached KV."""
        return client.stream(self.prompt, cache_salt=salt, **self.options)


def make_requests(count, seed, *, images):
    rng = random.Random(seed)
    # Longer than a block, so that requests which share one hit the prefix cache.
    openings = [_text(rng, 80) for _ in range(3)]
    pictures = [
        Image(encoded(noise(rng.randint(20, 90), rng.randint(20, 90), seed + n)))
        for n in range(_PICTURES if images else 0)
    ]
    return [_request(rng, openings, pictures) for _ in range(count)]


def outcome(answer):
    """All of an answer that a fault must not change."""
    return answer.token_ids, answer.text, answer.finish_reason, answer.logprobs


def _request(rng, openings, pictures):
    prompt = _text(rng, rng.randint(30, 150))
    if rng.random() < 0.3:
        prompt = f"{rng.choice(openings)} {prompt}"
    options = {"seed": rng.getrandbits(32), "max_tokens": rng.randint(100, 250)}
    options |= rng.choice(
        [
            {"temperature": 0},
            {"temperature": 1.0},
            {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "logprobs": 2},
            {"temperature": 0.7, "repetition_penalty": 1.2, "frequency_penalty": 0.3},
        ]
    )
    options |= {"regex": "[a-z ]{150,300}"} if rng.random() < 0.1 else {"ignore_eos": True}
    if pictures and rng.random() < 0.25:
        options["images"] = rng.sample(pictures, rng.randint(1, 2))
    return Request(prompt, options)


def _text(rng, words):
    return " ".join(rng.choices(_WORDS.split(), k=words))
