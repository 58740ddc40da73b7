"""The public runners. Those for text and for LLaVA are special cases of the multimodal one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvrelay.core.bundle import BackendName, Kernels
from kvrelay.core.cache_layout import KVDType
from kvrelay.core.errors import DamagedKVError, InvalidRequestError, ModelError, shorten
from kvrelay.core.job import Job, Prompt
from kvrelay.core.request import Chat, Image
from kvrelay.engine.settings import EngineSettings
from kvrelay.hub.options import DType, ExportOptions, Quantization
from kvrelay.prompt.inputs import cut, extended, parts_of, text_of
from kvrelay.prompt.prompter import Prompter
from kvrelay.runner.conversation import Conversation
from kvrelay.runner.interface import (
    Generation,
    GenerationConfig,
    Inputs,
    Runner,
    StatsCallback,
    TokenCallback,
)
from kvrelay.runner.kv_file import read_kv_file, write_kv_file
from kvrelay.runner.opening import ModelSpec, choice
from kvrelay.runner.session import BackendFactory

if TYPE_CHECKING:
    from kvrelay.runner.engine_session import EngineSession

PathName = str | PathLike[str]


class MultimodalRunner(Runner):
    """`model_path` is a bundle, a Hugging Face id, a folder, a Meta checkpoint or a stock program.

    `backend` is a backend's name, or a callable that makes one's own from a bundle and a number of
    threads. A `chunk_size` of 1 is sequential prefill. The rest are the flags of `kvrelay run`.
    """

    def __init__(
        self,
        model_path: PathName,
        tokenizer_path: PathName | None = None,
        *,
        backend: str | BackendFactory | None = None,
        threads: int | None = None,
        chunk_size: int = EngineSettings.chunk_size,
        kv_cache: bool | None = None,
        kv_dtype: str | None = None,
        max_seq_length: int | None = None,
        params: PathName | None = None,
        metadata: Mapping[str, Any] | None = None,
        dtype: str | None = None,
        text_only: bool = False,
        revision: str | None = None,
        quantization: str | None = None,
        kernels: str | None = None,
        calibration: PathName | None = None,
        base: PathName | None = None,
        chat_template: PathName | None = None,
        speculate: bool = True,
        draft_model: PathName | None = None,
    ) -> None:
        export = ExportOptions(
            max_seq_length=max_seq_length,
            params=None if params is None else Path(params),
            tokenizer=None if tokenizer_path is None else Path(tokenizer_path),
            metadata=metadata,
            dtype=choice("dtype", DType, dtype),
            text_only=text_only,
            revision=revision,
            quantization=choice("quantization", Quantization, quantization),
            kernels=choice("kernels", Kernels, kernels),
            calibration=None if calibration is None else Path(calibration),
            base=None if base is None else fspath(base),
        )
        chosen = backend if callable(backend) else choice("backend", BackendName, backend)
        if not isinstance(speculate, bool):  # the flag's "off" would count as true
            raise InvalidRequestError(f"speculate must be True or False, not {shorten(speculate)}")
        # A runner can go back to any position and save every one, so it keeps all their KV.
        engine = EngineSettings(
            threads,
            chunk_size=chunk_size,
            speculate=speculate,
            free_windows=False,
            kv_dtype=choice("kv_dtype", KVDType, kv_dtype),
        )
        draft = None if draft_model is None else fspath(draft_model)
        template = None if chat_template is None else Path(chat_template)
        spec = ModelSpec(fspath(model_path), chosen, export, engine, kv_cache, template, draft)
        self._conversation = Conversation(spec)

    @property
    def position(self) -> int:
        """How many positions are occupied, by inputs and by every token generated."""
        return len(self._conversation.history)

    @property
    def prompter(self) -> Prompter:
        """The model's `tokenizer`, `context` and `vocab_size`."""
        return self._conversation.prompter

    def is_loaded(self) -> bool:
        return self._conversation.session is not None

    def load(self) -> None:
        if not self.is_loaded():
            with self._conversation.call():
                self._conversation.load()

    def generate(
        self,
        inputs: Inputs = (),
        config: GenerationConfig | None = None,
        token_callback: TokenCallback | None = None,
        stats_callback: StatsCallback | None = None,
    ) -> Generation:
        return self._generate(inputs, config or GenerationConfig(), token_callback, stats_callback)

    def prefill(self, inputs: Inputs, config: GenerationConfig | None = None) -> int:
        return self._prefill(inputs, config or GenerationConfig())

    def stop(self) -> None:
        self._conversation.stopping.set()

    def reset(self) -> None:
        with self._conversation.call():
            self._conversation.history = Prompt(())

    def save_kv(self, path: PathName) -> None:
        """Write the KV and the position to one file, first computing any KV that is missing."""
        with self._conversation.call():
            session, history = self._session_with_kv(), self._conversation.history
            if not history.token_ids:
                raise InvalidRequestError("there is no KV to save: the runner is at position 0")
            for _ in session.prefill(Job(history), reusable=len(history)):
                pass
            write_kv_file(Path(path), session.state(), session.engine.bundle.fingerprint)

    def load_kv(self, path: PathName) -> int:
        """Continue from a saved file, and return its position. A refused file changes nothing."""
        with self._conversation.call():
            session = self._session_with_kv()
            state = read_kv_file(Path(path), session.engine.bundle.fingerprint)
            try:
                session.restore(state)
            except (DamagedKVError, InvalidRequestError) as error:
                raise DamagedKVError(f"the KV file {path} does not fit: {error}") from error
            self._conversation.history = state.prompt
            return self.position

    def _generate(
        self,
        inputs: Inputs,
        config: GenerationConfig,
        token_callback: TokenCallback | None,
        stats_callback: StatsCallback | None,
        start_pos: int | None = None,
    ) -> Generation:
        conversation = self._conversation
        with conversation.call():
            before = conversation.history
            prompt, text = self._prompt(inputs, config, start_pos)
            budget = config.resolve_max_new_tokens(self.prompter.context, len(prompt))
            request = config.request(inputs if isinstance(inputs, Chat) else (), budget)
            callback = None if config.warming else token_callback
            try:
                answer = conversation.generate(request, prompt, text * config.echo, callback)
            finally:
                if config.warming:
                    conversation.history = before
        if stats_callback and not config.warming:
            stats_callback(answer.stats)
        return answer

    def _prefill(
        self, inputs: Inputs, config: GenerationConfig, start_pos: int | None = None
    ) -> int:
        with self._conversation.call():
            prompt, _ = self._prompt(inputs, config, start_pos)
            config.resolve_max_new_tokens(self.prompter.context, len(prompt))
            self._conversation.prefill(Job(prompt))
            return self.position

    def _prompt(
        self, inputs: Inputs, config: GenerationConfig, start_pos: int | None
    ) -> tuple[Prompt, str]:
        """The whole conversation with the inputs added, and their text."""
        if isinstance(inputs, Chat):
            if config.num_bos or config.num_eos or start_pos:
                raise InvalidRequestError("a Chat starts at position 0, with its template's tokens")
            prompt = self.prompter.prompt(replace(inputs, inline_reasoning=True), tenant="")
            return prompt, self.prompter.tokenizer.decode(prompt.token_ids)
        parts, history = parts_of(inputs), self._conversation.history
        earlier = history if start_pos is None else cut(history, start_pos, "start_pos", "runner")
        prompt = extended(earlier, parts, self.prompter, config.num_bos, config.num_eos)
        if not prompt.token_ids:
            raise InvalidRequestError("the prompt is empty")
        return prompt, text_of(parts, self.prompter)

    def _session_with_kv(self) -> "EngineSession":
        from kvrelay.runner.engine_session import EngineSession

        session = self._conversation.load()
        if not isinstance(session, EngineSession):
            raise ModelError(
                "a stock program keeps its KV out of reach; export the model that it was made "
                "from with: kvrelay export MODEL --out DIR"
            )
        if not session.kv_cache:
            raise InvalidRequestError("a runner with kv_cache=False has no KV to save or load")
        return session


class TextLLMRunner(MultimodalRunner):
    """Takes a string, token ids or a Chat. Of a vision model it runs the text decoder."""

    def _prompt(
        self, inputs: Inputs, config: GenerationConfig, start_pos: int | None
    ) -> tuple[Prompt, str]:
        prompt, text = super()._prompt(inputs, config, start_pos)
        if prompt.images:
            raise InvalidRequestError("TextLLMRunner takes no images; use MultimodalRunner")
        return prompt, text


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
