from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import pytest
import tokenizers
import transformers
from huggingface_hub import snapshot_download
from pytorch_tokenizers.llama2c import Llama2cTokenizer

from kvrelay.prompt.assets import write_assets
from kvrelay.prompt.images.tiles import Tiler
from kvrelay.prompt.prompter import Prompter
from tests.prompt.cases import write_model_assets
from tests.support.real_models import COMMITS
from tests.support.tiny_models import CONTEXT, FAMILIES, write_tiny_model
from tests.support.tiny_tokenizers import VOCAB_SIZE, sentencepiece_model, write_tiktoken


@dataclass
class Kit:
    """A model's prompt folder, beside the reference that transformers reads from its source."""

    source: Path
    folder: Path
    prompter: Prompter

    @cached_property
    def processor(self):
        processor = transformers.AutoProcessor.from_pretrained(self.source)
        self._split_as_the_file_says(getattr(processor, "tokenizer", processor))
        return processor

    @cached_property
    def reference(self):
        return self._split_as_the_file_says(transformers.AutoTokenizer.from_pretrained(self.source))

    def _split_as_the_file_says(self, tokenizer):
        """transformers 5 drops the Digits step that SmolLM2 and SmolVLM were trained with."""
        file = tokenizers.Tokenizer.from_file(str(self.source / "tokenizer.json"))
        tokenizer.backend_tokenizer.pre_tokenizer = file.pre_tokenizer
        return tokenizer

    @cached_property
    def tiler(self):
        return Tiler.load(self.folder)

    @property
    def tokenizer(self):
        return self.prompter.tokenizer


@pytest.fixture(scope="session")
def tokenizer_files(tmp_path_factory):
    """Tokenizer files with nothing beside them, by format."""
    folder = tmp_path_factory.mktemp("tokenizers")
    model = folder / "sentencepiece.model"
    model.write_bytes(sentencepiece_model())
    Llama2cTokenizer(str(model)).export(str(folder / "tokenizer.bin"))
    return {
        "sentencepiece": model,
        "llama2c": folder / "tokenizer.bin",
        "tiktoken": write_tiktoken(folder / "tiktoken.model"),
    }


@pytest.fixture(scope="session")
def kit_of(tmp_path_factory, tokenizer_files):
    """Takes a tiny family, a bare tokenizer's format or a real model's name."""

    @cache
    def kit_of(name):
        folder, context, vocab_size = tmp_path_factory.mktemp("prompt"), CONTEXT, VOCAB_SIZE
        if name in FAMILIES:
            source = write_tiny_model(name, tmp_path_factory.mktemp(name))
        elif name in tokenizer_files:
            source = tokenizer_files[name]
        else:
            files = ["*.json", "*.txt", "*.jinja"]
            source = Path(snapshot_download(name, revision=COMMITS.get(name), allow_patterns=files))
            config = transformers.AutoConfig.from_pretrained(source).get_text_config()
            context, vocab_size = config.max_position_embeddings, config.vocab_size
        if name in tokenizer_files:
            write_assets(source, folder, tokenizer=source)
        else:
            write_model_assets(source, folder)
        return Kit(source, folder, Prompter(folder, context=context, vocab_size=vocab_size))

    return kit_of
