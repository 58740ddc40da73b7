"""The runner for LLaVA 1.5, with the three calls between which prefill and decode can be split."""

from collections.abc import Sequence
from dataclasses import replace

from kvrelay.core.job import Prompt
from kvrelay.core.request import Chat, Image
from kvrelay.prompt.inputs import extended, parts_of, text_of
from kvrelay.runner.config import GenerationConfig
from kvrelay.runner.interface import Generation, Inputs, StatsCallback, TokenCallback
from kvrelay.runner.multimodal import MultimodalRunner

# The system sentence that the model was trained with.
PRESET = (
    "A chat between a curious human and an artificial intelligence assistant. The assistant gives "
    "helpful, detailed, and polite answers to the human's questions. USER: "
)


class LlavaRunner(MultimodalRunner):
    """At position 0, `generate` and `prefill` put one BOS and the preset before their inputs.

    In every call the images go ahead of the text. The three methods below add nothing of their
    own. Each starts at `start_pos`, and forgets whatever came after it.
    """

    def prefill_prompt(self, prompt: str, start_pos: int, bos: int = 0, eos: int = 0) -> int:
        """Returns the new position."""
        return self._prefill(prompt, GenerationConfig(num_bos=bos, num_eos=eos), start_pos)

    def prefill_images(self, images: Sequence[Image], start_pos: int) -> int:
        """Returns the new position."""
        return self._prefill(images, GenerationConfig(num_bos=0), start_pos)

    def generate_from_pos(
        self,
        prompt: str,
        seq_len: int | None,
        start_pos: int,
        token_callback: TokenCallback | None = None,
        stats_callback: StatsCallback | None = None,
        *,
        config: GenerationConfig | None = None,
    ) -> Generation:
        """Add `prompt` with no BOS, and answer. `seq_len` bounds all positions, from 0."""
        config = config or GenerationConfig()
        seq_len = config.seq_len if seq_len is None else seq_len
        config = replace(config, seq_len=seq_len, num_bos=config.num_bos or 0)
        return self._generate(prompt, config, token_callback, stats_callback, start_pos)

    def _prompt(
        self, inputs: Inputs, config: GenerationConfig, start_pos: int | None
    ) -> tuple[Prompt, str]:
        if isinstance(inputs, Chat) or start_pos is not None:
            return super()._prompt(inputs, config, start_pos)
        parts = sorted(parts_of(inputs), key=lambda part: not isinstance(part, Image))
        if self.position or not parts:
            return super()._prompt(parts, config, start_pos)
        bos = 1 if config.num_bos is None else config.num_bos
        preset = extended(Prompt(()), [PRESET], self.prompter, bos, eos=0)
        prompt = extended(preset, parts, self.prompter, bos=0, eos=config.num_eos)
        return prompt, text_of(parts, self.prompter)
