import pytest

from tests.families.variants import copy_with
from tests.support.meta_checkpoints import TINY_METADATA, write_meta_checkpoint
from tests.support.tiny_tokenizers import write_tiktoken


@pytest.fixture(scope="session")
def meta_vision(model_of, tmp_path_factory):
    """A tiny Llama 3.2 Vision: its transformers folder, its .pth, and the options for that."""
    folder = tmp_path_factory.mktemp("meta-vision")
    # Meta's format has no other original context.
    rope = {"text_config.rope_parameters.original_max_position_embeddings": 8192}
    model = copy_with(model_of("mllama"), folder / "model", rope)
    checkpoint = write_meta_checkpoint(model, folder / "meta")
    options = {
        "params": checkpoint.with_name("params.json").rename(folder / "vision.json"),
        "tokenizer": write_tiktoken(folder / "ranks.model"),
        "metadata": TINY_METADATA,
    }
    return model, checkpoint, options
