"""One layer in each format: its values, its slices, and what is said when it is damaged."""

import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from kvrelay.core.errors import ModelError
from kvrelay.models.checkpoints.checkpoint import FolderCheckpoint
from kvrelay.models.checkpoints.quantized.checkpoint import QuantizedCheckpoint
from kvrelay.models.checkpoints.quantized.formats import FORMATS
from kvrelay.models.checkpoints.quantized.tensor import unpack
from tests.quantized.packing import awq_layer, gptq_layer, round_in_groups, words

NAME, STACK = "layer.weight", "layer.experts.down_proj"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def compressed(layout, **weights):
    groups = {"group_0": {"weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


def gptq(bits=4, shuffled=False, v2=False):
    config = {"quant_method": "gptq", "bits": bits, "group_size": 32, "desc_act": shuffled}
    config |= {"checkpoint_format": "gptq_v2"} if v2 else {}
    weight = noise(32, 96)
    weight[::3] = weight[::3].abs()  # whose zero points are 0
    return config, *gptq_layer(NAME, weight, bits, 32, shuffled, v2)


def awq():
    return {"quant_method": "awq", "group_size": 32}, *awq_layer(NAME, noise(24, 96))


def ordered_groups(packed_zeros=True):
    groups = torch.arange(96) * 37 % 96 // 32
    codes, zeros, scales, values = round_in_groups(noise(20, 96), 4, groups)
    parts = {"packed": words(codes, 4), "shape": torch.tensor([20, 96]), "scale": scales}
    parts["zero_point"] = words(zeros.T, 4).T if packed_zeros else (zeros - 8).to(torch.int8)
    parts["g_idx"] = groups.int()
    config = compressed(
        "pack-quantized", num_bits=4, group_size=32, symmetric=False, actorder="group"
    )
    return config, {f"{NAME}_{part}": each for part, each in parts.items()}, values


def fp8(shape, block, stored=None, ending="scale_inv", **config):
    name, codes = NAME if len(shape) == 2 else STACK, noise(*shape).to(torch.float8_e4m3fn)
    scales = noise(*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1])).exp()
    values = codes.float() * torch.kron(scales, torch.ones(block))[..., : shape[-2], : shape[-1]]
    tensors = {name: codes, f"{name}_{ending}": scales if stored is None else scales.view(stored)}
    return {"quant_method": "fp8"} | config, tensors, values


def fp4(*shape):
    codes = (noise(*shape) * 1000).long() % 16
    return (codes[..., ::2] + 16 * codes[..., 1::2]).byte(), E2M1[codes]


def mxfp4():
    (blocks, values), powers = fp4(3, 10, 2, 32), (noise(3, 10, 2) * 3).round()
    tensors = {f"{STACK}_blocks": blocks, f"{STACK}_scales": (powers + 127).byte()}
    return {"quant_method": "mxfp4"}, tensors, (values * 2 ** powers[..., None]).flatten(2).mT


def nvfp4():
    (codes, values), scales = fp4(10, 64), noise(10, 4).exp().to(torch.float8_e4m3fn)
    parts = {"packed": codes, "scale": scales, "global_scale": torch.tensor([4.0])}
    config = compressed("nvfp4-pack-quantized", num_bits=4, type="float", group_size=16)
    values = values * scales.float().repeat_interleave(16, 1) / 4
    return config, {f"{NAME}_{part}": each for part, each in parts.items()}, values


# The config, the stored tensors and their values.
LAYERS = {
    "awq": awq(),
    **{f"gptq{bits}": gptq(bits) for bits in (2, 3, 4, 8)},
    "gptq v2": gptq(v2=True),
    "gptq in order": gptq(shuffled=True),
    "compressed in order": ordered_groups(),
    "compressed with bytes for zeros": ordered_groups(packed_zeros=False),
    "fp8 in cut blocks": fp8((21, 40), (8, 16), weight_block_size=[8, 16]),
    "fp8 in default blocks": fp8((130, 129), (128, 128)),
    "fp8 by tensor": fp8((21, 40), (21, 40), (), "scale"),
    "fp8 by tensor among blocks": fp8((21, 40), (21, 40), (1,), "scale", weight_block_size=[8, 16]),
    "fp8 by row": fp8((21, 40), (1, 40), (21,), "scale"),
    "fp8 stack in blocks": fp8((3, 21, 40), (8, 16), weight_block_size=[8, 16]),
    "fp8 stack by expert": fp8((3, 21, 40), (21, 40), (3,), weight_block_size=None),
    "fp8 stack by column": fp8((3, 21, 40), (21, 1), None, "scale", quant_method="fbgemm_fp8"),
    "mxfp4": mxfp4(),
    "nvfp4": nvfp4(),
}


@pytest.fixture
def opened(tmp_path):
    def opened(config, tensors):
        path = tmp_path / "model.safetensors"
        save_file({name: each.contiguous() for name, each in tensors.items()}, path)
        settings = FORMATS[config["quant_method"]].model_validate(config)
        return QuantizedCheckpoint(FolderCheckpoint(path, tied=False), settings)

    return opened


def read_all(checkpoint):
    return [checkpoint.tensor(name) for name in checkpoint.names()]


@pytest.mark.parametrize("case", LAYERS)
def test_every_slice_has_the_values_that_were_stored(opened, case):
    config, tensors, values = LAYERS[case]
    plain = {"layer.bias": noise(3), "norm.weight": noise(5)}
    unused = {"layer.input_scale": noise(1), "attention.k_scale": noise(2)}
    checkpoint, name = opened(config, tensors | plain | unused), NAME if values.ndim == 2 else STACK
    assert set(checkpoint.names()) == {name, *plain}
    assert all(torch.equal(checkpoint.tensor(it), plain[it]) for it in plain)
    assert torch.equal(checkpoint.tensor(name, *values.shape), values)
    for rows in slice(0, 1), slice(1, 2), slice(2, 19), slice(len(values) - 1, 1000):
        assert torch.equal(checkpoint.read(name, rows), values[rows])
    assert checkpoint.is_mxfp4(name) == (case == "mxfp4")


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(1, 8), st.integers(1, 70))
def test_codes_of_any_width_are_unpacked(bits, count):
    codes = (noise(2, count) * 1e4).long() % 2**bits
    assert torch.equal(unpack(words(codes, bits), bits)[:, :count].long(), codes)


def as_words(text):
    return torch.tensor([int(word, 16) for word in text.split()]).int()


def counting(bits):
    """A weight of 32 outputs and 32 inputs, whose scales are 1."""
    outputs, inputs = torch.arange(32)[:, None], torch.arange(32)
    codes, zeros = (3 * outputs + 5 * inputs + inputs // 8) % 2**bits, outputs**2 % 2**bits
    return (codes - zeros).float()


def test_words_that_autoawq_packed(opened):
    """AutoAWQ 0.2.9 gave these for the second input of `counting`."""
    tensors = {
        "layer.qweight": as_words("a4e871b5 2c60f93d " * 2).expand(32, -1),
        "layer.qzeros": as_words("19914040 " * 4)[None],
        "layer.scales": torch.ones(1, 32),
    }
    weight = opened({"quant_method": "awq", "group_size": -1}, tensors).tensor(NAME)
    assert torch.equal(weight[:, 1], counting(4)[:, 1])


@pytest.mark.parametrize(
    ("bits", "layout", "codes", "zeros"),
    [
        (2, "gptq", "e4e49393 4e4e3939", "eeeeeeef " * 2),
        (3, "gptq", "8cc67543 19d5ea87 33aa1e0f", "c70c70c7 70c70c70 0c70c70c"),
        (3, "gptq_v2", "8cc67543 19d5ea87 33aa1e0f", "08308308 83083083 30830830"),
        (4, "gptq", "61c72d83 fa50b61c 83e94fa5 1c72d83e", "037f82ff " * 4),
        (4, "gptq_v2", "61c72d83 fa50b61c 83e94fa5 1c72d83e", "14909410 " * 4),
        (
            *(8, "gptq", "120d0803 26211c17 3b36312c 4f4a4540 645f5a55 78736e69 8d88837e a19c9792"),
            "0802ffff 3023180f 7863503f e0c3a88f 68431fff 10e3b88f d8a3703f c083480f",
        ),
    ],
)
def test_words_that_gptqmodel_packed(opened, bits, layout, codes, zeros):
    """GPTQModel 7.7.0 gave these for the second output of `counting`, and for all zero points."""
    tensors = {
        "layer.qweight": as_words(codes)[:, None].expand(-1, 32),
        "layer.qzeros": as_words(zeros)[None],
        "layer.scales": torch.ones(1, 32),
    }
    weight = opened({"quant_method": "gptq", "bits": bits, "format": layout}, tensors).tensor(NAME)
    assert torch.equal(weight[1], counting(bits)[1])
    assert torch.equal(weight[:, 0] - weight[0, 0], -(torch.arange(32.0) ** 2 % 2**bits))


def test_a_gptq_layer_may_have_its_own_bits_and_groups(opened):
    config, tensors, values = gptq(8)
    config |= {"bits": 4, "group_size": 128}
    with pytest.raises(ModelError, match=r"layer\.qzeros has shape"):
        opened(config, tensors)
    config["dynamic"] = {"layer": {"bits": 8, "group_size": 32}, "-:other": {}}
    assert torch.equal(opened(config, tensors).tensor(NAME), values)


DAMAGED = "awq", "gptq in order", "compressed in order", "fp8 in cut blocks", "mxfp4", "nvfp4"


@pytest.mark.parametrize("case", DAMAGED)
def test_a_part_that_is_missing_or_misshapen_is_named(opened, case):
    config, tensors, _ = LAYERS[case]
    for name, tensor in tensors.items():
        rest = {other: each for other, each in tensors.items() if other != name}
        with pytest.raises(ModelError, match=f"no {re.escape(name)}$"):
            opened(config, rest)
        with pytest.raises(ModelError, match=f"{re.escape(name)} is None"):
            opened(config, rest | {name: torch.zeros(tensor.shape, dtype=torch.int16)})
        with pytest.raises(ModelError, match=r"^layer\.\S+ has shape"):
            opened(config, rest | {name: torch.cat([tensor, tensor])})


@pytest.mark.parametrize(
    ("case", "name", "value"),
    [
        ("awq", "layer.scales", float("nan")),
        ("gptq4", "layer.scales", float("inf")),
        ("gptq4", "layer.g_idx", 3),
        ("compressed in order", f"{NAME}_g_idx", -1),
        ("compressed in order", f"{NAME}_shape", -1),
        ("fp8 in cut blocks", f"{NAME}_scale_inv", float("nan")),
        ("fp8 in cut blocks", NAME, float("nan")),
        ("mxfp4", f"{STACK}_scales", 255),
        ("mxfp4", f"{STACK}_scales", 254),
        ("nvfp4", f"{NAME}_global_scale", 0),
    ],
)
def test_a_value_that_cannot_be_right_is_named(opened, case, name, value):
    config, tensors, _ = LAYERS[case]
    damaged = tensors[name].clone(memory_format=torch.contiguous_format)
    damaged.view(-1)[-1] = value
    with pytest.raises(ModelError, match=f"{re.escape(name)}.* damaged"):
        read_all(opened(config, tensors | {name: damaged}))


@pytest.mark.parametrize("name", ["layer.pre_quant_scale", "layer.weight_scale_2", NAME])
def test_a_tensor_that_would_change_a_layer_is_not_dropped(opened, name):
    config, tensors, _ = LAYERS["awq"]
    with pytest.raises(ModelError, match=f"has '{name}' beside that layer's AWQ weights"):
        opened(config, tensors | {name: noise(96)})
