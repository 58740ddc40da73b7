"""Writes an embedder's or a reranker's prompt folder: its tokenizer, and each prompt's layout."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import normalizers
from transformers import AutoTokenizer, PreTrainedConfig

from kvrelay.core.config import ModelConfig
from kvrelay.core.encoder_config import Task
from kvrelay.core.errors import ModelError, shorten
from kvrelay.core.files import write_file
from kvrelay.export.encoders.modules import SETTINGS, read_settings
from kvrelay.prompt.layouts import TOKENIZER_FILE, Layout, Layouts, Run
from kvrelay.tokenizer.tokenizer import any_of, marks_a_turn, split_at

# Private characters, which stand for the texts while a chat template is rendered.
_SLOTS = {"\ue000": "{query}", "\ue001": "{text}"}
# The names that models and APIs have for the two kinds of text. The first prompt found serves all.
_KINDS = ("query", "search_query"), ("document", "passage", "corpus", "search_document")
_FILE_NAMES = ("bert", "roberta", "distilbert", "camembert", "xlm-roberta")
_UNSUPPORTED = (
    *("processing_kwargs", "processor_kwargs", "config_args", "config_kwargs"),
    *("query_length", "document_length", "query_expansion"),
)


class TextSource:
    """A model's tokenizer, as transformers builds it, and what sentence-transformers adds."""

    def __init__(self, folder: Path, config: PreTrainedConfig) -> None:
        self._settings = read_settings(folder, SETTINGS)
        files = (read_settings(folder, f"sentence_{name}_config.json") for name in _FILE_NAMES)
        self._transformer = own = next(filter(None, files), {})
        processing = dict(own.get("processing_kwargs") or {})
        self._template_options = processing.pop("chat_template", None) or {}
        options = dict(own.get("processor_kwargs") or own.get("tokenizer_args") or {})
        self.stated_length = options.pop("model_max_length", None) or own.get("max_seq_length")
        options.pop("padding_side", None)  # nothing is padded here
        left = own | {"processing_kwargs": processing, "processor_kwargs": options}
        for name in _UNSUPPORTED:
            if left.get(name):
                raise ModelError(
                    f"sentence_bert_config.json sets {name} to {shorten(left[name])}, "
                    "which is not supported"
                )
        try:
            tokenizer = AutoTokenizer.from_pretrained(
                folder, config=config, trust_remote_code=False
            )
            self._tokenizer: Any = tokenizer
            self._backend = self._tokenizer.backend_tokenizer
        except Exception as error:  # tokenizers raises nothing narrower
            cause = " ".join(str(error).split())[:200]
            raise ModelError(f"cannot read the tokenizer in {folder}: {cause}") from error
        added = self._backend.get_added_tokens_decoder().items()
        self._specials = {
            it.content: id_ for id_, it in added if it.special or marks_a_turn(it.content)
        }
        # Without its files, a tokenizer class makes a vocabulary of its special tokens alone.
        if self._backend.get_vocab_size() <= len(self._specials) + 1:
            raise ModelError(f"{folder} has no tokenizer.json, nor a vocabulary in another form")
        self._backend.no_truncation()
        self._backend.no_padding()
        if self._transformer.get("do_lower_case"):
            steps = normalizers.Lowercase(), self._backend.normalizer
            self._backend.normalizer = normalizers.Sequence([it for it in steps if it is not None])

    @property
    def max_length(self) -> int:
        return int(self.stated_length or self._tokenizer.model_max_length)

    def write(self, config: ModelConfig, out: Path) -> None:
        if (most := max(self._backend.get_vocab().values())) >= config.text.vocab_size:
            size = config.text.vocab_size
            raise ModelError(f"the tokenizer has the id {most}, and the model only {size} tokens")
        prompts: dict[str, str] = self._settings.get("prompts") or {}
        if (default := self._settings.get("default_prompt_name")) and default not in prompts:
            raise ModelError(f"{SETTINGS} has no prompt by its default name, {shorten(default)}")
        named = prompts | {"": prompts.get(default or "", "")}
        for names in _KINDS:
            found = next(filter(None, map(prompts.get, names)), "")
            named |= {name: prompts.get(name) or found for name in names}
        layouts = {name: self._layout(prompt or "", config) for name, prompt in named.items()}
        if (frame := max(each.fixed_tokens for each in layouts.values())) >= config.text.context:
            raise ModelError(
                f"--max-seq-length must be over the {frame} tokens that the model adds to a text"
            )
        Layouts(layouts, cuts_start=self._tokenizer.truncation_side == "left").write(out)
        write_file(out / TOKENIZER_FILE, self._tokenizer_for_text())

    def _layout(self, prompt: str, config: ModelConfig) -> Layout:
        assert config.encoder is not None
        is_pair = config.task is Task.RERANK
        if message := (self._transformer.get("modality_config") or {}).get("message"):
            return self._chat_layout(prompt, is_pair, message)
        # Two tokens stand for the texts, and the tokenizer's template puts its own around them.
        word = self._backend.encode("a", add_special_tokens=False)
        word.truncate(1)
        whole = self._backend.post_process(word, word if is_pair else None)
        has_types = config.text.token_types and "token_type_ids" in self._tokenizer("a")
        first = _escaped(prompt) + ("{query}" if is_pair else "{text}")
        texts = iter([first, "{text}"])
        runs = []
        for id_, type_, is_own in zip(
            whole.ids, whole.type_ids, whole.special_tokens_mask, strict=True
        ):
            text = "" if is_own else next(texts)
            runs.append(Run((id_,) if is_own else (), text, type_ if has_types else 0))
            if runs[-1].type >= (config.text.token_types or 1):
                raise ModelError(f"the tokenizer gives the token type {type_}, unlike the model")
        runs = [part for run in runs for part in self._with_specials(run)]
        unpooled = 0
        if prompt and not config.encoder.pools_prompt:
            ids = self._backend.encode(prompt).ids
            unpooled = len(ids) - (ids[-1] in self._tokenizer.all_special_ids)
        return Layout(tuple(runs), unpooled)

    def _chat_layout(self, prompt: str, is_pair: bool, modality: Mapping[str, Any]) -> Layout:
        def render(query: str, text: str) -> str:
            turns = [("system", prompt)] if prompt else []
            turns += [("query", query), ("document", text)] if is_pair else [("user", text)]
            is_flat = modality.get("format", "flat") == "flat"
            messages = [
                {"role": role, "content": said if is_flat else [{"type": "text", "text": said}]}
                for role, said in turns
            ]
            try:
                return self._tokenizer.apply_chat_template(
                    messages, **self._template_options | {"tokenize": False}
                )
            except Exception as error:  # a template can raise anything
                raise ModelError(f"cannot render the model's chat template: {error}") from error

        rendered = render(*_SLOTS)
        form = _escaped(rendered).translate(str.maketrans(_SLOTS))
        tried = render(" A b\n", " C d\n")
        strips = tried == form.format(query="A b", text="C d")
        is_plain = strips or tried == form.format(query=" A b\n", text=" C d\n")
        if not is_plain or [rendered.count(each) for each in _SLOTS] != [is_pair, 1]:
            raise ModelError("the model's chat template does not write each text once, as it is")
        return Layout(tuple(self._with_specials(Run(text=form))), strips=strips)

    def _with_specials(self, run: Run) -> list[Run]:
        """In the model's own text, a special token's name means that token."""
        runs = []
        for piece in split_at(run.text, any_of(self._specials), self._specials):
            if isinstance(piece, int):
                runs.append(Run((piece,), type=run.type))
            elif re.search(r"\{(query|text)\}", piece.replace("{{", "")):
                runs.append(Run(text=piece, type=run.type))
            else:
                ids = self._backend.encode(piece.format(), add_special_tokens=False).ids
                runs.append(Run(tuple(ids), type=run.type))
        return runs or [run]

    def _tokenizer_for_text(self) -> bytes:
        """One that makes no special token of any text, once it is told to encode them as text."""
        fields = json.loads(self._backend.to_str()) | {"post_processor": None}
        is_unigram = fields["model"]["type"] == "Unigram"
        for token in fields["added_tokens"]:
            if token["content"] in self._specials:
                token["special"] = True
                # Unigram would find it among its pieces, but never sees a space.
                token["content"] = " " * is_unigram + token["content"]
        for piece in fields["model"]["vocab"] if is_unigram else ():
            piece[0] = " " * (piece[0] in self._specials) + piece[0]
        return json.dumps(fields, sort_keys=True).encode()


def _escaped(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")
