"""What makes a mixture of experts hard, planted in the tiny ones."""

import torch
from torch.overrides import TorchFunctionMode

# By number. Every token scores the twins alike, and the near twins within a few parts in 1,000.
TWINS, NEAR_TWINS, NEARNESS = (1, 6), (2, 5), 2e-3
# The router's weights for the first are large, as are a few inner channels of the second.
LOUD_EXPERT, UNEVEN_EXPERT, LOUD, UNEVEN = 3, 4, 2.0, 30.0


def routers(model):
    return [each for each in model.modules() if type(each).__name__.endswith("Router")]


@torch.no_grad()
def plant_in_experts(layer):
    for block in layer.modules():
        if hasattr(block, "expert_bias"):  # LFM's, which is no parameter
            block.expert_bias.copy_(0.2 * torch.arange(len(block.expert_bias)).cos())
            _tie(block.expert_bias)
        if hasattr(block, "shared_expert"):  # together they add as much as one MLP would
            block.shared_expert.down_proj.weight /= 2
            block.experts.down_proj /= 2
        if hasattr(block, "experts") and not block.experts.is_transposed:
            size = block.experts.down_proj.shape[2]
            block.experts.gate_up_proj[UNEVEN_EXPERT, size : size + 2] *= UNEVEN
            block.experts.down_proj[UNEVEN_EXPERT, :, :2] /= UNEVEN
    for router in routers(layer):
        weight = getattr(router, "proj", router).weight
        weight[LOUD_EXPERT] *= LOUD
        _tie(weight)
        if hasattr(router, "bias"):
            _tie(router.bias)
        if hasattr(router, "per_expert_scale"):
            router.per_expert_scale.tanh_().mul_(0.4).add_(1)


def _tie(rows):
    rows[TWINS[1]] = rows[TWINS[0]]
    rows[NEAR_TWINS[1]] = rows[NEAR_TWINS[0]] + NEARNESS * rows[NEAR_TWINS[1]] * (rows.ndim > 1)


class _StableTopK(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function not in (torch.topk, torch.Tensor.topk):
            return function(*arguments, **keywords or {})
        scores, count = arguments if len(arguments) > 1 else (*arguments, keywords["k"])
        return tuple(it[..., :count] for it in scores.sort(dim=-1, descending=True, stable=True))


def break_ties_low(model):
    """torch's topk may give either of two equal scores. Make routers take the lower expert."""
    for router in routers(model):

        def forward(*arguments, usual=router.forward, **keywords):
            with _StableTopK():
                return usual(*arguments, **keywords)

        router.forward = forward
