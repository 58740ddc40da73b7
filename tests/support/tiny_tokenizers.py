"""Small tokenizers, trained on the spot, with each family's special tokens and chat format."""

import base64
import io
from pathlib import Path

import sentencepiece
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import LlamaTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

VOCAB_SIZE = 512

CORPUS = """\
The quick brown fox jumps over the lazy dog. Hello, world! What is in this picture?
Once upon a time there was a little cat that lived in a red house beside the blue river.
Count with me: one two three four five six seven eight nine ten, and 0 1 2 3 4 5 6 7 8 9.
You are a helpful assistant. Describe the image, answer the question, and tell me a story.
A server reads the prompt, fills its cache, and sends every block to another worker.
The system, the user and the assistant take turns; each message has a role and some content.
Morning light crossed the garden while children played games near their school.
Please explain why water freezes, which planet is largest, and how engines produce power.
People often write short letters about travel, weather, music, history and good food.

def first(items):
    return {"name": "value", "list": [true, false, null]}


USER: Where is the café? ASSISTANT: It stands between those green trees.
"""

CHATML = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nBe brief.<|im_end|>\n{% endif %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
# Turns must alternate, and the system text is folded into the first one.
LLAMA2 = (
    "{% set has_system = messages[0].role == 'system' %}"
    "{% for m in (messages[1:] if has_system else messages) %}"
    "{% if m.role != loop.cycle('user', 'assistant') %}"
    "{{ raise_exception('user and assistant must take turns') }}{% endif %}"
    "{% set text = m.content %}"
    "{% if loop.first and has_system %}"
    "{% set text = '<<SYS>>\n' + messages[0].content + '\n<</SYS>>\n\n' + text %}{% endif %}"
    "{% if m.role == 'user' %}{{ bos_token + '[INST] ' + text.strip() + ' [/INST]' }}"
    "{% else %}{{ ' ' + text.strip() + ' ' + eos_token }}{% endif %}{% endfor %}"
)
LLAMA3 = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ '<|start_header_id|>' + m.role + '<|end_header_id|>\n\n' + m.content | trim }}<|eot_id|>"
    "{% endfor %}{% if add_generation_prompt %}"
    "{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}{% endif %}"
)
# Like some of the real ones, this drops content that is not a list of parts.
SMOLVLM = (
    "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}"
    "{{ ':' if m.content[0].type == 'image' else ': ' }}"
    "{% for part in m.content %}{% if part.type == 'image' %}<image>"
    "{% elif part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}"
    "{{ '<end_of_utterance>\n' }}{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
# Within a message, the images move ahead of the text.
LLAVA = (
    "{% for m in messages %}{% if m.role != 'system' %}{{ m.role | upper }}: {% endif %}"
    "{% for part in m.content if part.type == 'image' %}{{ '<image>\n' }}{% endfor %}"
    "{% for part in m.content if part.type == 'text' %}"
    "{% generation %}{{ part.text + ' ' }}{% endgeneration %}{% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
# The system message must be a string; the others may be either form.
MLLAMA = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ '<|start_header_id|>' + m.role + '<|end_header_id|>\n\n' }}"
    "{% if m.role == 'system' %}{{ m.content | trim }}"
    "{% elif m.content is string %}{{ m.content }}"
    "{% else %}{% for part in m.content %}"
    "{{ '<|image|>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<|eot_id|>"
    "{% endfor %}{% if add_generation_prompt %}"
    "{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}{% endif %}"
)
# An answer opens with a thought, which is dropped from every turn before the last question.
QWEN = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}"
    "{% if m.reasoning_content and loop.last %}"
    "{{ '<think>\n' + m.reasoning_content + '\n</think>\n\n' }}{% endif %}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}{{ '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n<think>\n' }}{% endif %}"
)
QWEN_MARKS = {
    "vision_start": "<|vision_start|>",
    "vision_end": "<|vision_end|>",
    "image": "<|image_pad|>",
    "video": "<|video_pad|>",
}

LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3_SPECIALS = [
    "<|begin_of_text|>",
    "<|end_of_text|>",
    "<|reserved_special_token_0|>",
    "<|reserved_special_token_1|>",
    "<|finetune_right_pad_id|>",
    "<|step_id|>",
    "<|start_header_id|>",
    "<|end_header_id|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|python_tag|>",
]


def smol_tokenizer(vision: bool):
    """Byte-level BPE whose first ids are ChatML's tokens, as in SmolLM2 and SmolVLM."""
    first = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    grid = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    marks = ["<global-img>", *grid, "<fake_token_around_image>", "<image>", "<end_of_utterance>"]
    split = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(False)]
    return PreTrainedTokenizerFast(
        tokenizer_object=_byte_level(split, first, marks if vision else []),
        bos_token="<|im_start|>",
        eos_token="<end_of_utterance>" if vision else "<|im_end|>",
        pad_token="<|im_end|>",
        chat_template=SMOLVLM if vision else CHATML,
    )


def qwen_tokenizer():
    first = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *QWEN_MARKS.values()]
    split = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(False)]
    return PreTrainedTokenizerFast(
        tokenizer_object=_byte_level(split, first, ["<think>", "</think>"]),
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=QWEN,
    )


def llama3_tokenizer(vision: bool):
    """Byte-level BPE that adds a BOS. The image token lies just past the vocabulary."""
    split = [
        pre_tokenizers.Split(Regex(LLAMA3_SPLIT), "isolated"),
        pre_tokenizers.ByteLevel(False, use_regex=False),
    ]
    tokenizer = _byte_level(split, [], LLAMA3_SPECIALS, ignore_merges=True)
    bos = LLAMA3_SPECIALS[0]
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{bos} $A", special_tokens=[(bos, tokenizer.token_to_id(bos))]
    )
    if vision:
        tokenizer.add_special_tokens(["<|image|>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token=bos,
        eos_token="<|eot_id|>",
        pad_token="<|finetune_right_pad_id|>",
        chat_template=MLLAMA if vision else LLAMA3,
    )


def llama2_tokenizer(folder: Path, vision: bool):
    """SentencePiece BPE with byte fallback. Leaves its tokenizer.model in `folder`."""
    added = ["<image>", "<pad>"] if vision else []
    (folder / "tokenizer.model").write_bytes(sentencepiece_model(VOCAB_SIZE - len(added)))
    tokenizer = LlamaTokenizer.from_pretrained(folder, add_bos_token=True)
    tokenizer.add_tokens(added, special_tokens=True)
    tokenizer.chat_template = LLAVA if vision else LLAMA2
    return tokenizer


def sentencepiece_model(size: int = VOCAB_SIZE) -> bytes:
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS.splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=size,
        byte_fallback=True,
        character_coverage=1.0,
        split_digits=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


def _byte_level(split, first, last, **options) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(**options))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(split)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE - len(last),
        special_tokens=first,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    # The extra text earns a token for two newlines, which the real vocabularies have.
    tokenizer.train_from_iterator([CORPUS, *["\n\n"] * 4], trainer)
    tokenizer.add_special_tokens(last)
    assert tokenizer.get_vocab_size() == VOCAB_SIZE
    return tokenizer


def write_tiktoken(path: Path, ranks: int = VOCAB_SIZE - len(LLAMA3_SPECIALS)) -> Path:
    """The tiny Llama 3 vocabulary in Meta's format. By default every id is as in tokenizer.json."""
    byte_of = {char: byte for byte, char in bytes_to_unicode().items()}
    names = llama3_tokenizer(vision=False).convert_ids_to_tokens(range(ranks))
    pieces = [base64.b64encode(bytes(byte_of[char] for char in name)) for name in names]
    path.write_bytes(b"".join(b"%s %d\n" % (piece, rank) for rank, piece in enumerate(pieces)))
    return path


TEKKEN_SPLIT = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TEKKEN_MERGED = [b"he", b"The", b"'The", b"eB", b"12", b"\n\n", b"is", b" is", "你".encode()[:2]]
TEKKEN_SIZE = 1000 + 256 + len(_TEKKEN_MERGED)


def tekken_fields(version: str = "v13") -> dict:
    """A tekken.json. Like the real ones, it goes on past the tokens that the model has."""
    pieces = [*(bytes([byte]) for byte in range(256)), *_TEKKEN_MERGED, b"un"]
    specials = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]
    specials += [f"<SPECIAL_{rank}>" for rank in range(5, 17)]
    specials += ["[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"]
    return {
        "config": {
            "pattern": TEKKEN_SPLIT,
            "default_vocab_size": TEKKEN_SIZE,
            "default_num_special_tokens": 1000,
            "version": version,
        },
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(piece).decode()}
            for rank, piece in enumerate(pieces)
        ],
        "special_tokens": [{"rank": rank, "token_str": name} for rank, name in enumerate(specials)],
    }
