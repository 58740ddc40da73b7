"""The shapes that an embedder's or a reranker's config calls for in its own tables."""

from collections.abc import Callable

from kvrelay.core.config import TextConfig
from kvrelay.core.encoder_config import EncoderConfig, Task
from kvrelay.core.layers import AttentionLayer
from kvrelay.core.stored_values import require
from kvrelay.models.encoders import parts
from kvrelay.models.pooling import HEAD_ACTIVATIONS, head_table
from kvrelay.models.shapes import AtLeast, Shape


def encoder_tables(
    text: TextConfig, encoder: EncoderConfig, rows_of: Callable[[str], int]
) -> dict[str, Shape]:
    """Only its stored weight says how many outputs a dense step has, so `rows_of` gives that."""
    parts.require_encodable(text)
    require(not text.injected_layers and encoder.pooling, "it is not an encoder's config")
    require(encoder.task is not Task.GENERATE, "an encoder cannot generate")
    tables: dict[str, Shape] = {
        parts.POSITION_EMBEDDINGS: (AtLeast(text.context), text.hidden_size),
        parts.TYPE_EMBEDDINGS: (text.token_types, text.hidden_size),
        parts.FINAL_BIAS: (text.hidden_size,),
    }
    heads = {each.heads.queries for each in text.layers if isinstance(each, AttentionLayer)}
    tables[parts.RELATIVE_BIAS] = max(heads), AtLeast(1)
    width = text.hidden_size * len(encoder.pooling)
    for index, step in enumerate(encoder.head):
        weight, bias, skip = (head_table(index, part) for part in ("weight", "bias", "skip"))
        require(step.activation in HEAD_ACTIVATIONS, f"{weight} has an unknown activation")
        outputs = rows_of(weight) if step.kind == "dense" else width
        tables[weight] = tables[skip] = (outputs, width) if step.kind == "dense" else (width,)
        tables[bias], width = (outputs,), outputs
    require(0 < encoder.dimensions <= width, f"its head gives {width} dimensions")
    return tables
