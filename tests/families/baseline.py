"""The answers that every other route must repeat: one engine, one request at a time, no cache."""

from functools import cached_property

from kvrelay.client import Image
from kvrelay.core.job import Job, Prompt
from kvrelay.core.sampling import Sampling
from kvrelay.engine.engine import Engine
from kvrelay.engine.settings import EngineSettings
from kvrelay.prompt.prompter import Prompter
from tests.families.variants import IDS
from tests.support.reference import noise_image, question

# They end inside a block, and the longest passes every window and original context.
TEXTS = [Prompt(ids) for ids in (IDS[:7], IDS[:100], IDS[50:190], IDS)]
TOKENS = 40
QUESTION, PICTURES = "Compare them", [noise_image(3, (150, 50)), noise_image(4, (30, 120))]
CLIENT_OPTIONS = {"seed": 5, "temperature": 1, "ignore_eos": True}  # the sampling of `job`


def job(prompt, max_tokens=TOKENS):
    return Job(prompt, Sampling(seed=5), max_tokens, logprobs=1)


def plain_engine(bundle, chunk_size, kv_dtype=None):
    settings = EngineSettings(
        chunk_size=chunk_size, prefix_cache=False, speculate=False, kv_dtype=kv_dtype
    )
    return Engine.load(bundle, settings)


class Baseline:
    """`answers` follow `prompts`. The two requests are keyword arguments for a client.

    The long request asks for `long_tokens`. If the bundle takes images, it and the last prompt are
    about two pictures.
    """

    def __init__(self, bundle, long_tokens, kv_dtype=None):
        self.settings = EngineSettings(kv_dtype=kv_dtype)
        self.bundle, self._engine = bundle, plain_engine(bundle, 13, kv_dtype)
        self.prompts, self._long_prompt, sent = TEXTS, Prompt(IDS[:150]), {"prompt": IDS[:150]}
        if bundle.config.vision:
            self._long_prompt = Prompter.from_bundle(bundle).prompt(question(QUESTION, *PICTURES))
            self.prompts = [*TEXTS, self._long_prompt]
            sent = {"prompt": QUESTION, "images": [Image(it.data, "high") for it in PICTURES]}
        self.answers = [list(self._engine.generate(job(prompt))) for prompt in self.prompts]
        self.short_request = CLIENT_OPTIONS | {"prompt": TEXTS[2].token_ids, "max_tokens": TOKENS}
        self.long_request = CLIENT_OPTIONS | sent | {"max_tokens": long_tokens}

    @cached_property
    def _long_answer(self):
        long_job = job(self._long_prompt, self.long_request["max_tokens"])
        ids = tuple(token.id for token in self._engine.generate(long_job))
        assert len(set(ids)) > 100, "an answer that repeats itself would hide a wrong cache"
        return ids

    def assert_relayed(self, answer):
        """Check the answer to `short_request`, whose KV a prefill worker computed."""
        assert answer.token_ids == tuple(token.id for token in self.answers[2])
        assert answer.stats.kv_bytes > 0

    def assert_moved(self, answer):
        """Check the answer to `long_request`, which lost its decode worker once."""
        assert (answer.token_ids, answer.stats.migrations) == (self._long_answer, 1)
