"""Tiny random models of every family, written as Hugging Face folders with no download.

The Llamas share one decoder shape and one vision width, so like pieces share a lowered program.
`tiny_decoders` describes the other families.
"""

from pathlib import Path

import torch
import transformers as hf
from transformers.models.clip.image_processing_pil_clip import CLIPImageProcessorPil
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.mllama.image_processing_pil_mllama import MllamaImageProcessorPil

from tests.support.tiny_decoders import (
    DECODERS,
    TOWERS,
    build_decoder,
    plant_in_tower,
    plant_outliers,
)
from tests.support.tiny_tokenizers import (
    VOCAB_SIZE,
    llama2_tokenizer,
    llama3_tokenizer,
    smol_tokenizer,
)

FAMILIES = ("llama", "llama2", "llama3", "smolvlm", "llava", "mllama")
VISION_FAMILIES = ("smolvlm", "llava", "mllama")
CONTEXT = 2048
TILE = 32
PATCH = 8

TEXT = {
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "vocab_size": VOCAB_SIZE,
    "max_position_embeddings": CONTEXT,
    "rms_norm_eps": 1e-5,
}
VISION = {"hidden_size": 32, "intermediate_size": 64, "image_size": TILE, "patch_size": PATCH}
# A short original context, so that scaling changes frequencies that short prompts feel.
SCALED_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def write_tiny_model(family: str, folder: Path, seed: int = 0) -> Path:
    """Write a model and its tokenizer or processor. `seed` changes the weights alone."""
    folder.mkdir(parents=True, exist_ok=True)
    hf.logging.disable_progress_bar()
    if family in DECODERS:
        return write_decoder(build_decoder(*DECODERS[family]), folder, seed)
    model, processor = _BUILDERS[family](folder)
    _randomize(model, seed)
    model.save_pretrained(folder, max_shard_size="200KB" if family == "llama3" else "1GB")
    processor.save_pretrained(folder)
    return folder


def write_decoder(parts, folder, seed=0):
    """`parts` are a model, its tokenizer and any image processor."""
    model = parts[0]
    _randomize(model, seed)
    plant_outliers(model.get_decoder())
    if model.config.model_type in TOWERS:
        plant_in_tower(model.model.visual)
    if model.config.model_type in (*TOWERS, "lfm2_moe"):
        model.generation_config.do_sample = True  # or a model card's values would apply
    for part in parts:
        part.save_pretrained(folder)
    return folder


def _llama(folder):
    tokenizer = smol_tokenizer(vision=False)
    config = _decoder(tokenizer, tie_word_embeddings=True, rope_parameters=_rope(100000.0))
    return hf.LlamaForCausalLM(config), tokenizer


def _llama2(folder):
    tokenizer = llama2_tokenizer(folder, vision=False)
    return hf.LlamaForCausalLM(_decoder(tokenizer)), tokenizer


def _llama3(folder):
    tokenizer = llama3_tokenizer(vision=False)
    config = _decoder(tokenizer, num_hidden_layers=3, rope_parameters=dict(SCALED_ROPE))
    return _ending_like_llama3(hf.LlamaForCausalLM(config), tokenizer), tokenizer


def _smolvlm(folder):
    """Four positions a tile."""
    tokenizer = smol_tokenizer(vision=True)
    config = hf.Idefics3Config(
        # As in the real model, only generation_config.json has the EOS that ends a turn.
        text_config=_decoder(
            tokenizer, eos_token_id=2, pad_token_id=2, rope_parameters=_rope(100000.0)
        ).to_dict(),
        vision_config={**VISION, "num_attention_heads": 2, "num_hidden_layers": 2},
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=2,
        tie_word_embeddings=False,
    )
    model = hf.Idefics3ForConditionalGeneration(config)
    model.generation_config = hf.GenerationConfig(
        bos_token_id=0, eos_token_id=tokenizer.eos_token_id, pad_token_id=2
    )
    images = Idefics3ImageProcessorPil(
        size={"longest_edge": 4 * TILE}, max_image_size={"longest_edge": TILE}
    )
    return model, hf.Idefics3Processor(
        images, tokenizer, image_seq_len=4, chat_template=tokenizer.chat_template
    )


def _llava(folder):
    """Sixteen positions an image, from the last vision layer but one."""
    tokenizer = llama2_tokenizer(folder, vision=True)
    config = hf.LlavaConfig(
        text_config=_decoder(tokenizer),
        vision_config=hf.CLIPVisionConfig(**VISION, num_attention_heads=2, num_hidden_layers=3),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        image_seq_length=(TILE // PATCH) ** 2,
    )
    images = CLIPImageProcessorPil(
        size={"shortest_edge": TILE}, crop_size={"height": TILE, "width": TILE}
    )
    return hf.LlavaForConditionalGeneration(config), hf.LlavaProcessor(
        images,
        tokenizer,
        patch_size=PATCH,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=tokenizer.chat_template,
    )


def _mllama(folder):
    """The stack is self, cross, self, cross. The image token's id equals the vocabulary size."""
    tokenizer = llama3_tokenizer(vision=True)
    text = TEXT | {
        "num_hidden_layers": 4,
        "cross_attention_layers": [1, 3],
        "rope_parameters": dict(SCALED_ROPE),
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    }
    vision = VISION | {
        "attention_heads": 2,
        "num_hidden_layers": 3,
        "num_global_layers": 2,
        "intermediate_layers_indices": [0, 1],
        "vision_output_dim": 3 * VISION["hidden_size"],
        "max_num_tiles": 4,
    }
    config = hf.MllamaConfig(text_config=text, vision_config=vision, image_token_index=VOCAB_SIZE)
    model = _ending_like_llama3(hf.MllamaForConditionalGeneration(config), tokenizer)
    images = MllamaImageProcessorPil(
        size={"height": TILE, "width": TILE},
        max_image_tiles=4,
        image_mean=[0.48, 0.46, 0.41],
        image_std=[0.27, 0.26, 0.28],
    )
    return model, hf.MllamaProcessor(images, tokenizer, chat_template=tokenizer.chat_template)


_BUILDERS = dict(zip(FAMILIES, (_llama, _llama2, _llama3, _smolvlm, _llava, _mllama), strict=True))


def _decoder(tokenizer, **changes):
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    return hf.LlamaConfig(**(TEXT | ids | {"head_dim": 16} | changes))


def _rope(theta):
    return {"rope_type": "default", "rope_theta": theta}


def _ending_like_llama3(model, tokenizer):
    model.generation_config = hf.GenerationConfig(
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.convert_tokens_to_ids(
            ["<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"]
        ),
    )
    return model


@torch.no_grad()
def _randomize(model, seed):
    """Give every parameter a value that matters, so that leaving one out changes the logits."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("bias"):
            value = 0.2 * noise
        elif parameter.numel() == 1:  # a gate
            value = 0.6 + 0.3 * noise.tanh()
        elif name in ("model.norm.weight", "model.embedding_norm.weight"):
            # With mixed signs, a tied head does not just repeat its input token.
            value = noise.sign() * (1 + 0.4 * noise.tanh())
        elif "norm" in name:
            value = 1 + 0.4 * noise.tanh()
        elif ("embed" in name and "patch_embed" not in name) or "lm_head" in name:
            value = 0.3 * noise
        elif ".experts." in name:  # a stack of matrices
            value = noise / parameter.shape[-1] ** 0.5
        else:
            value = noise / parameter[0].numel() ** 0.5
        parameter.copy_(value)
