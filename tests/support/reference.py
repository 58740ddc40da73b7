"""transformers as the outside reference for logits, mended where it departs from Meta's code."""

import io
import math

import numpy as np
import torch
import transformers
from PIL import Image as PillowImage
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from kvrelay.core.request import Chat, Detail, Image, Message
from tests.support.real_models import COMMITS
from tests.support.tiny_experts import break_ties_low


def noise_image(seed, size=(50, 40), detail=Detail.HIGH):
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
    return png(pixels, detail)


def png(pixels, detail=Detail.HIGH):
    file = io.BytesIO()
    PillowImage.fromarray(pixels).save(file, "PNG")
    return Image(file.getvalue(), detail)


def question(text, *images):
    return Chat((Message("user", (*images, text)),))


def load_reference(model):
    revision = COMMITS.get(model)
    config = transformers.AutoConfig.from_pretrained(model, revision=revision)
    sees = hasattr(config, "vision_config")
    loader = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    reference = loader.from_pretrained(model, revision=revision, dtype=torch.float32).eval()
    if config.model_type == "mllama":
        tap_layer_inputs(reference)
        blind_text_before_images(reference)
    break_ties_low(reference)
    return reference


def tap_layer_inputs(mllama):
    """As ImageTransformer in llama-models' llama3/multimodal/model.py, and transformers 4.53."""

    def with_the_input_first(encoder, arguments, output):
        output.hidden_states = (arguments[0], *output.hidden_states)

    mllama.model.vision_model.transformer.register_forward_hook(with_the_input_first)


def blind_text_before_images(mllama):
    """As CrossAttention in that file: a row that sees no image is zeroed after attention too."""

    def unchanged_where_masked(layer, arguments, keywords, output):
        sees = keywords["full_text_row_masked_out_mask"]
        return output if sees is None else torch.where(sees[:, 0].bool(), output, arguments[0])

    for layer in mllama.get_decoder().layers:
        if hasattr(layer, "cross_attn"):
            layer.register_forward_hook(unchanged_where_masked, with_kwargs=True)


@torch.no_grad()
def reference_logits(reference, token_ids, **image_inputs):
    return reference(input_ids=torch.tensor([token_ids]), **image_inputs).logits[0]


def processed(model, chat):
    """The chat as transformers' own processor prepares it: token ids, and the image inputs."""
    messages = [
        {"role": message.role, "content": [_part(part) for part in message.parts]}
        for message in chat.messages
    ]
    if transformers.AutoConfig.from_pretrained(model).model_type.startswith("qwen"):
        return _processed_for_qwen(model, messages)
    processor = transformers.AutoProcessor.from_pretrained(model)
    inputs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    inputs.pop("attention_mask")
    return tuple(inputs.pop("input_ids")[0].tolist()), dict(inputs)


def _processed_for_qwen(model, messages):
    """Its processor cannot be made without torchvision, for videos. These are its other steps."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    pictures = [part["image"] for m in messages for part in m["content"] if "image" in part]
    inputs = dict(Qwen2VLImageProcessorPil.from_pretrained(model)(pictures, return_tensors="pt"))
    pad, counts = "<|image_pad|>", (inputs["image_grid_thw"].prod(1) // 4).tolist()
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    first, *rest = text.split(pad)
    text = first + "".join(pad * count + after for count, after in zip(counts, rest, strict=True))
    ids = tokenizer.encode(text)
    is_image = torch.tensor([ids]) == tokenizer.convert_tokens_to_ids(pad)
    return tuple(ids), inputs | {"mm_token_type_ids": is_image.int()}


def _part(part):
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image", "image": PillowImage.open(io.BytesIO(part.data)).convert("RGB")}


def mean_kl(reference, logits, spared=0.0):
    """Over all positions but the `spared` share of them, where it is largest."""
    expected, actual = reference.double().log_softmax(-1), logits.double().log_softmax(-1)
    each = (expected.exp() * (expected - actual)).sum(-1).flatten().sort().values
    return float(each[: len(each) - math.ceil(spared * len(each))].mean())
