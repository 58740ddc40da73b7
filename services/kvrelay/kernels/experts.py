"""Builds the steps of a routed MLP for `builder.py`, and checks every size that they trust."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.core.config_limits import MAX_WIDTH
from kvrelay.core.layers import ROUTER_GAINS, Experts
from kvrelay.kernels import expert_kernel, router_kernel
from kvrelay.kernels.packed import K_BLOCK, MXFP4, NR, padded
from kvrelay.kernels.packed_experts import PackedExperts
from kvrelay.kernels.program import COUNT, ROUTER_ROWS, SLOTS, STEP, Workspace, require
from kvrelay.kernels.router_kernel import CALL, GROUP_FIELDS, ROUTER_EXPERTS

Step = dict[str, Any]

# A task jumps to the next expert after so many panels, and each jump slows the reading of memory.
_MOST_DOWN_PANELS = 8  # in one task, whose sums for 512 rows then take half of a 1 MB cache
_TASKS_FOR_A_THREAD = 2


class RoutedSteps:
    """One layer's router and experts. It must outlive the steps that it gives."""

    def __init__(
        self,
        experts: Experts,
        hidden: int,
        packed: PackedExperts,
        gains: Mapping[str, Tensor],
        activation: int,
        hadamard: int,
        workspace: Workspace,
    ) -> None:
        """`activation` is the address of its numbers."""
        self._experts, self._width, self._size = experts, padded(hidden), padded(experts.size)
        require(max(hidden, experts.size) <= MAX_WIDTH)
        require(not hadamard or K_BLOCK % hadamard == 0)
        self._tensors = self._router(hidden, gains) | self._weights(hidden, packed)
        # With no Hadamard transform to spread its outliers, a row needs more than eight bits.
        terms = 1 if hadamard else 2
        spread = self._width // NR // (_TASKS_FOR_A_THREAD * workspace.threads)
        self._down_panels = max(1, min(_MOST_DOWN_PANELS, spread))
        fields = {
            **{name: each.data_ptr() for name, each in self._tensors.items()},
            **self._scratch(terms, workspace),
            **{"count": experts.count, "chosen": experts.chosen, "limit": experts.limit or 0},
            **{"hidden": self._width, "size": self._size, "activation": activation},
            "is_sigmoid": experts.scoring == "sigmoid",
            "renormalized": experts.renormalized,
            "hadamard": hadamard and math.gcd(experts.size, hadamard),
            "narrow": MXFP4 if packed.mxfp4 else 4,
            "terms": terms,
            "down_panels": self._down_panels,
        }
        self._call = np.array([tuple(fields[name] for name in CALL.names or ())], CALL)
        self._sum_bytes(workspace)

    def steps(self, inputs: int, by: int) -> list[Step]:
        """From those two slots, of which the first is overwritten. The last step needs a target."""
        router, kernel = router_kernel, expert_kernel
        scoring_tasks = -(-self._experts.count // ROUTER_EXPERTS)
        steps: list[Step] = [
            {
                "task": router.score_experts,
                "source": by,
                "tasks": scoring_tasks,
                "per": ROUTER_ROWS,
            },
            {"task": kernel.choose_and_quantize, "source": inputs, "tasks": 1, "per": 1},
            {"task": router.sort_slots, "tasks": 1, "items": 1},
            {"task": kernel.multiply_up, "tasks": self._size // K_BLOCK},
            {"task": kernel.quantize_inner, "tasks": 1},
            {"task": kernel.multiply_down, "tasks": -(-self._width // (NR * self._down_panels))},
        ]
        steps[-1]["items"] = 1
        shared = {"experts": self._call.ctypes.data, "width": self._width}
        return [each | shared | {"task": each["task"].address} for each in steps]

    def _router(self, hidden: int, gains: Mapping[str, Tensor]) -> dict[str, Tensor]:
        count, tensors = self._experts.count, {}
        for name in ROUTER_GAINS:
            shape = (count, hidden) if name == "router" else (count,)
            tensors[name] = _checked(gains.get(name), torch.float32, *shape)
        if any(padding := (0, self._width - hidden, 0, -count % ROUTER_EXPERTS)):
            tensors["router"] = functional.pad(tensors["router"], padding)
        return tensors

    def _weights(self, hidden: int, packed: PackedExperts) -> dict[str, Tensor]:
        shape = self._experts.count, 2 * self._size + self._width
        _checked(packed.mxfp4, torch.bool)
        _checked(packed.bits, torch.uint8, shape[0], shape[1] // NR)
        require(set(packed.bits.unique().tolist()) <= {4, 8})
        starts = packed.starts(hidden, self._experts.size)
        return {
            "data": _checked(packed.panels, torch.uint8, int(starts[-1])),
            "starts": torch.from_numpy(starts),
            "byte_sums": torch.empty(shape, dtype=torch.int32),
            "scales": _checked(packed.scale, torch.float32, *shape),
            "biases": _checked(packed.bias, torch.float32, *shape),
        }

    def _scratch(self, terms: int, workspace: Workspace) -> dict[str, int]:
        count, chosen, record = (
            self._experts.count,
            self._experts.chosen,
            expert_kernel.record_bytes.py_func,
        )
        row_bytes = {
            "logits": 4 * count,
            **dict.fromkeys(("numbers", "slot_rows"), 8 * chosen),
            **dict.fromkeys(("weights", "slot_weights"), 4 * chosen),
            "groups": 8 * GROUP_FIELDS * (chosen + 1),  # no group is empty
            "inputs": terms * record(self._width),
            "inner": 4 * chosen * self._size,
            "inner_inputs": chosen * terms * record(self._size),
            "totals": 4 * self._width,
        }
        return {name: workspace.address(name, size) for name, size in row_bytes.items()}

    def _sum_bytes(self, workspace: Workspace) -> None:
        frame, step = np.zeros(SLOTS, np.int64), np.zeros(1, STEP)
        frame[COUNT] = step["frame"] = frame.ctypes.data
        step["experts"], panels = self._call.ctypes.data, len(self._tensors["starts"]) - 1
        workspace.parallel_for(expert_kernel.sum_expert_panel.address, step.ctypes.data, panels)


def _checked(tensor: Tensor | None, dtype: torch.dtype, *shape: int) -> Tensor:
    require(tensor is not None and tensor.dtype is dtype and tensor.shape == shape)
    assert tensor is not None
    return tensor.contiguous()
