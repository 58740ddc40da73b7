"""AWQ's and GPTQ's layouts, written with Python's integers. Their libraries pin other releases."""

import torch

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # the outputs in a word, from its lowest bits


def words(codes, bits):
    """Each row's codes end to end, as int32."""
    size = -(-codes.shape[1] * bits // 32) * 4
    numbers = (sum(code << bits * i for i, code in enumerate(row)) for row in codes.tolist())
    data = bytearray(b"".join(number.to_bytes(size, "little") for number in numbers))
    return torch.frombuffer(data, dtype=torch.int32).view(len(codes), -1)


def round_in_groups(weight, bits, groups):
    """Codes of [outputs, inputs], zero points and scales of [outputs, groups], and their values."""
    parts = weight[:, groups.argsort(stable=True)].unflatten(1, (int(groups.max()) + 1, -1))
    low, high, top = parts.amin(2).clamp(max=0), parts.amax(2).clamp(min=0), 2**bits - 1
    scales = ((high - low) / top).half()
    zeros = (-low / scales).round().long().clamp(0, top)
    codes = ((weight / scales[:, groups]).round().long() + zeros[:, groups]).clamp(0, top)
    return codes, zeros, scales, (codes - zeros[:, groups]) * scales[:, groups].float()


def awq_layer(name, weight, group=32):
    """The stored tensors, and the weight that they stand for."""
    codes, zeros, scales, values = round_in_groups(
        weight, 4, torch.arange(weight.shape[1]) // group
    )
    order = torch.arange(len(weight)).view(-1, 8)[:, AWQ_ORDER].flatten()
    parts = {"qweight": words(codes[order].T, 4), "qzeros": words(zeros[order].T, 4)}
    return _named(name, parts | {"scales": scales.T}), values


def gptq_layer(name, weight, bits=4, group=32, shuffled=False, v2=False):
    places = torch.arange(weight.shape[1])
    groups = (places * 37 % len(places) if shuffled else places) // group
    codes, zeros, scales, values = round_in_groups(weight, bits, groups)
    if v2:
        stored_zeros = words(zeros.T, bits)
    elif bits == 3:
        stored_zeros = words((zeros.T - 1) % 8, bits)
    else:
        stored_zeros = words(zeros.T, bits) - words(torch.ones_like(zeros.T), bits)
    parts = {"qweight": words(codes, bits).T, "qzeros": stored_zeros, "scales": scales.T}
    return _named(name, parts | {"g_idx": groups.int()}), values


def _named(name, parts):
    return {name.removesuffix("weight") + part: each.contiguous() for part, each in parts.items()}
