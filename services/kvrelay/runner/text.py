"""The runner for text."""

from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.job import Prompt
from kvrelay.runner.config import GenerationConfig
from kvrelay.runner.interface import Inputs
from kvrelay.runner.multimodal import MultimodalRunner


class TextLLMRunner(MultimodalRunner):
    """Takes a string, token ids or a Chat. Of a vision model it runs the text decoder."""

    def _prompt(
        self, inputs: Inputs, config: GenerationConfig, start_pos: int | None
    ) -> tuple[Prompt, str]:
        prompt, text = super()._prompt(inputs, config, start_pos)
        if prompt.images:
            raise InvalidRequestError("TextLLMRunner takes no images; use MultimodalRunner")
        return prompt, text
