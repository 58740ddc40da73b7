"""What a row costs beside an ordinary one, estimated from the model's shape."""

from kvrelay.core.config import TextConfig

_ATTENTION_SLOWNESS = 3  # of a float32 product, beside an int8 one
_RANKING_COST = 1024  # of normalizing and ranking one logit, in int8 products
_LEAST_EVEN_DEPTH = 1024  # for any model small enough to have less, a step is short anyway


def even_depth(text: TextConfig) -> float:
    """The position at which a row's attention takes as long as its linear layers."""
    attending = (each for i, each in enumerate(text.layers) if i not in text.recurrent_layers)
    queries = sum(layer.result_width for layer in attending)
    return max(sum(_weights(text)) / (2 * queries * _ATTENTION_SLOWNESS), _LEAST_EVEN_DEPTH)


def scoring_cost(text: TextConfig) -> float:
    """What scoring adds to a position, in positions: the head, and layers that others skip."""
    weights, usual = _weights(text), max((text.last_keeping_layer, *text.cross_layers)) + 1
    head = text.vocab_size * (text.hidden_size + _RANKING_COST)
    return (head + sum(weights[usual:])) / sum(weights[:usual])


def _weights(text: TextConfig) -> list[int]:
    """How many each layer's linear parts have."""
    return [
        text.hidden_size * (layer.row_width + layer.result_width + 3 * layer.mlp_size)
        for layer in text.layers
    ]
