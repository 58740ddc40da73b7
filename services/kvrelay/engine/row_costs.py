"""What a row costs beside an ordinary one, estimated from the model's shape."""

from kvrelay.core.config import TextConfig

_ATTENTION_SLOWNESS = 3  # of a float32 product, beside an int8 one
_RANKING_COST = 1024  # of normalizing and ranking one logit, in int8 products
_LEAST_EVEN_DEPTH = 1024  # for any model small enough to have less, a step is short anyway


def even_depth(text: TextConfig) -> float:
    """The position at which a row's attention takes as long as its linear layers."""
    attention = 2 * text.query_channels * _ATTENTION_SLOWNESS
    return max(sum(text.layer_weights) / attention, _LEAST_EVEN_DEPTH)


def scoring_cost(text: TextConfig) -> float:
    """What scoring adds to a position, in positions: the head, and layers that others skip."""
    weights, usual = text.layer_weights, max((text.last_keeping_layer, *text.cross_layers)) + 1
    head = text.vocab_size * (text.hidden_size + _RANKING_COST)
    return (head + sum(weights[usual:])) / sum(weights[:usual])
