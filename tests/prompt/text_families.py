"""Model folders with no weights, whose tiny tokenizers and templates have each family's traits."""

import json
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from tokenizers import AddedToken, Tokenizer, normalizers, processors

from tests.support.tiny_tokenizers import llama2_tokenizer, llama3_tokenizer

# Drops the thoughts of earlier answers.
QWEN = (
    "{% for m in messages %}{% set text = m.content %}"
    "{% if m.role == 'assistant' and not loop.last and '</think>' in text %}"
    "{% set text = text.split('</think>')[-1].lstrip('\\n') %}{% endif %}"
    "<|im_start|>{{ m.role }}\n{{ text }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Takes a switch out of the system text, and prints the date.
SMOLLM3 = (
    "{% set quick = messages[0].role == 'system' and '/no_think' in messages[0].content %}"
    "Year: {{ strftime_now('%Y') }}\n{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'system' %}{{ m.content.replace('/no_think', '').rstrip() }}"
    "{% else %}{% generation %}{{ m.content }}{% endgeneration %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{{ '<think></think>' if quick }}{% endif %}"
)
# Nothing but the next marker ends a question.
DEEPSEEK = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}"
    "<｜Assistant｜>{{ m.content.split('</think>')[-1] + eos_token }}"
    "{% else %}{{ '<｜User｜>' if m.role == 'user' }}{{ m.content }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<｜Assistant｜><think>\n{% endif %}"
)
PHI = (
    "{% for m in messages if m.content or m.role != 'system' %}"
    "<|{{ m.role }}|>\n{{ m.content }}<|end|>\n{% endfor %}"
    "{{ '<|assistant|>\n' if add_generation_prompt else eos_token }}"
)
# Reads typed parts only.
GEMMA = (
    "{{ bos_token }}{% for m in messages %}"
    "<start_of_turn>{{ m.role | replace('assistant', 'model') }}\n"
    "{% for part in m.content %}{{ '<start_of_image>' if part.type == 'image' }}"
    "{{ part.text | trim }}{% endfor %}<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
THOUGHTS = ["<think>", "</think>"]


def write_json(folder: Path, **files) -> None:
    for name, fields in files.items():
        (folder / f"{name}.json").write_text(json.dumps(fields))


@cache
def _byte_level_json() -> str:
    return llama3_tokenizer(vision=False).backend_tokenizer.to_str()


@cache
def _byte_fallback_json() -> str:
    with TemporaryDirectory() as folder:
        return llama2_tokenizer(Path(folder), vision=False).backend_tokenizer.to_str()


def _tokenizer(text, specials, words, **options) -> Tokenizer:
    tokenizer = Tokenizer.from_str(text)
    tokenizer.post_processor = processors.Sequence([])
    tokenizer.add_special_tokens([AddedToken(name, **options) for name in specials])
    tokenizer.add_tokens([AddedToken(name, normalized=False) for name in words])
    return tokenizer


def _chatml(template):
    tokenizer = _tokenizer(_byte_level_json(), ["<|im_start|>", "<|im_end|>"], THOUGHTS)
    return tokenizer, template, {"eos_token": "<|end_of_text|>"}


def _deepseek():
    """Its role markers are not declared special."""
    names = {"bos_token": "<｜begin▁of▁sentence｜>", "eos_token": "<｜end▁of▁sentence｜>"}
    words = ["<｜User｜>", "<｜Assistant｜>", *THOUGHTS]
    return _tokenizer(_byte_level_json(), names.values(), words), DEEPSEEK, names


def _phi():
    """Every run gets a space, and a marker swallows the new line after it."""
    markers = ["<|system|>", "<|user|>", "<|assistant|>", "<|end|>"]
    tokenizer = _tokenizer(_byte_fallback_json(), markers, THOUGHTS, rstrip=True)
    tokenizer.pre_tokenizer = None
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    return tokenizer, PHI, {"bos_token": "<s>", "eos_token": "</s>"}


def _gemma():
    """No run gets a space. White space and HTML are added tokens, as here are the turn markers."""
    words = ["<start_of_turn>", "<end_of_turn>", "\n", "\n\n", "▁▁", "<b>", *THOUGHTS]
    tokenizer = _tokenizer(_byte_fallback_json(), [], words)
    tokenizer.add_special_tokens(["<start_of_image>"])
    tokenizer.pre_tokenizer = None
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    bos = [("<s>", tokenizer.token_to_id("<s>"))]
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=bos)
    return tokenizer, GEMMA, {"bos_token": "<s>", "eos_token": "</s>"}


# By model_type.
_BUILDERS = {
    "qwen3": lambda: _chatml(QWEN),
    "smollm3": lambda: _chatml(SMOLLM3),
    "llama": _deepseek,
    "phi3": _phi,
    "gemma3": _gemma,
}
TEXT_FAMILIES = tuple(_BUILDERS)


def write_text_family(model_type: str, folder: Path) -> Path:
    tokenizer, template, names = _BUILDERS[model_type]()
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(
        folder,
        config={"model_type": model_type},
        tokenizer_config=names,
        chat_template={"chat_template": template},
    )
    return folder
