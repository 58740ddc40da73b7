"""Tiny random embedders and rerankers, each saved as its real counterpart is published.

Every weight is random and attention is sharp, so that a wrong position, window, mask or bias moves
the result. Windows and lengths are short, so that a text of a few hundred words passes them.
"""

import json
import random
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from tests.support.tiny_encoder_tokenizers import (
    WORDS,
    bert_tokenizer,
    gemma_tokenizer,
    modernbert_tokenizer,
    mpnet_tokenizer,
    qwen_tokenizer,
    roberta_tokenizer,
    xlm_roberta_tokenizer,
)
from tests.support.tiny_tokenizers import CHATML, VOCAB_SIZE

SHARPNESS = 1.3  # of queries and keys, so that scores have a deviation of about its square
IDENTITY, TANH = "torch.nn.modules.linear.Identity", "torch.nn.modules.activation.Tanh"
LOCAL, GLOBAL = "sliding_attention", "full_attention"
JUDGE = (
    "{% set said = namespace(system='Find the answer.', query='', document='') %}"
    "{% for m in messages %}"
    "{% if m.role == 'system' %}{% set said.system = m.content %}"
    "{% elif m.role == 'query' %}{% set said.query = m.content %}"
    "{% elif m.role == 'document' %}{% set said.document = m.content %}{% endif %}{% endfor %}"
    "{{ '<|im_start|>system\nSay yes or no.<|im_end|>\n<|im_start|>user\n' }}"
    "{{ '<Instruct>: ' + said.system + '\n<Query>: ' + said.query }}"
    "{{ '\n<Document>: ' + said.document + '<|im_end|>\n' }}"
    "{{ '<|im_start|>assistant\n<think>\n\n</think>\n\n' }}"
)


def words(count: int, seed: int = 0) -> str:
    """A token each for the BERTs, and more for others. With one seed, fewer are a prefix."""
    return " ".join(random.Random(seed).choices(WORDS, k=count))


def assert_close(ours, expected):
    """How near to sentence-transformers the float32 weights must come."""
    np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-4)


@dataclass(frozen=True)
class Dense:
    width: int
    activation: str = IDENTITY
    bias: bool = False


@dataclass(frozen=True)
class TinyEncoder:
    """`files` is the form of its sentence-transformers files: "legacy", "current" or None."""

    task: str
    saved_class: str
    config: dict
    tokenizer: Callable
    length: int
    files: str | None = "legacy"
    pooling: tuple[str, ...] = ("mean",)
    include_prompt: bool = True
    dense: tuple[Dense, ...] = ()
    normalizes: bool = True
    lowers_case: bool = False
    settings: dict = field(default_factory=dict)  # for config_sentence_transformers.json
    omitted: tuple[str, ...] = ()  # files that the real one lacks


SHARED = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
}
BERT = SHARED | {
    "model_type": "bert",
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-12,
    "max_position_embeddings": 320,
    "position_embedding_type": "absolute",
    "type_vocab_size": 2,
    "pad_token_id": 0,
}
# These three count positions from after the padding token's id.
ROBERTA = BERT | {
    "model_type": "roberta",
    "layer_norm_eps": 1e-5,
    "max_position_embeddings": 130,
    "type_vocab_size": 1,
    "pad_token_id": 1,
}
XLM_ROBERTA = ROBERTA | {"model_type": "xlm-roberta"}
MPNET = SHARED | {
    "model_type": "mpnet",
    "architectures": ["MPNetForMaskedLM"],
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-5,
    "max_position_embeddings": 258,
    "relative_attention_num_buckets": 32,
    "pad_token_id": 1,
}
MODERNBERT = SHARED | {
    "model_type": "modernbert",
    "num_hidden_layers": 3,
    "intermediate_size": 96,
    "hidden_activation": "gelu",
    "max_position_embeddings": 640,
    "global_attn_every_n_layers": 2,
    "local_attention": 16,
    "global_rope_theta": 160000.0,
    "local_rope_theta": 1000.0,
    "position_embedding_type": "absolute",  # which the real configs have, and nothing reads
    "norm_eps": 1e-5,
    "attention_bias": False,
    "mlp_bias": False,
    "norm_bias": False,
    "classifier_bias": False,
    "classifier_activation": "gelu",
    "classifier_pooling": "mean",
}
NOMIC_BERT = SHARED | {
    "model_type": "nomic_bert",
    "hidden_size": 128,
    "hidden_act": "silu",
    "layer_norm_eps": 1e-12,
    "max_position_embeddings": 256,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1000.0},
    "type_vocab_size": 2,
    # The same again, in the names of the code that it was first published with.
    "n_embd": 128,
    "n_head": 2,
    "n_inner": 128,
    "n_layer": 2,
    "activation_function": "swiglu",
    "rotary_emb_base": 1000,
    "rotary_emb_fraction": 1.0,
    "rotary_emb_interleaved": False,
    "rotary_scaling_factor": None,
    "prenorm": False,
    "causal": False,
    "qkv_proj_bias": False,
    "mlp_fc1_bias": False,
    "mlp_fc2_bias": False,
}
QWEN3 = SHARED | {
    "model_type": "qwen3",
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 192,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
EMBEDDING_GEMMA = SHARED | {
    "model_type": "gemma3_text",
    "num_hidden_layers": 3,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "query_pre_attn_scalar": 48,
    "max_position_embeddings": 160,
    "use_bidirectional_attention": True,
    "sliding_window": 24,
    "layer_types": [LOCAL, GLOBAL, LOCAL],
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e3,
    "rms_norm_eps": 1e-6,
}
ONE_LABEL = {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
SEARCH = {"prompts": {"query": "the question: ", "document": "a letter about: "}}

embedder, reranker = partial(TinyEncoder, "embed"), partial(TinyEncoder, "rerank")
TINY_ENCODERS = {
    "bert": embedder("BertModel", BERT, bert_tokenizer, 256),
    "bert_dense": embedder(
        "BertModel",
        BERT | {"hidden_size": 128},
        bert_tokenizer,
        128,
        files="current",
        pooling=("cls",),
        dense=(Dense(48, TANH, bias=True),),
    ),
    "bert_every_pooling": embedder(
        "BertModel",
        BERT,
        bert_tokenizer,
        128,
        files="current",
        pooling=("lasttoken", "weightedmean", "max", "cls", "mean_sqrt_len_tokens", "mean"),
        include_prompt=False,
        normalizes=False,
        settings={
            "prompts": SEARCH["prompts"] | {"story": "tell me a story: "},
            "default_prompt_name": "story",
        },
    ),
    "roberta": embedder(
        "RobertaModel",
        ROBERTA,
        roberta_tokenizer,
        128,
        pooling=("max", "mean", "weightedmean"),
        include_prompt=False,
        lowers_case=True,
        settings=SEARCH,
    ),
    "xlm_roberta": embedder(
        "XLMRobertaForMaskedLM", XLM_ROBERTA, xlm_roberta_tokenizer, 128, None, normalizes=False
    ),
    "mpnet": embedder("MPNetModel", MPNET, mpnet_tokenizer, 192),
    "modernbert": embedder(
        "ModernBertModel",
        MODERNBERT,
        modernbert_tokenizer,
        640,
        pooling=("cls",),
        normalizes=False,
        omitted=("config_sentence_transformers.json",),
    ),
    "nomic_bert": embedder("NomicBertModel", NOMIC_BERT, bert_tokenizer, 256, normalizes=False),
    # The real one's config names the causal model, though its tensors are the bare one's.
    "qwen3": embedder(
        "Qwen3Model",
        QWEN3 | {"architectures": ["Qwen3ForCausalLM"]},
        partial(qwen_tokenizer, CHATML, ends_texts=True),
        192,
        pooling=("lasttoken",),
        settings={"prompts": {"query": "Instruct: answer the question\nQuery:", "document": ""}},
        omitted=("sentence_bert_config.json",),
    ),
    "embedding_gemma": embedder(
        "Gemma3TextModel",
        EMBEDDING_GEMMA,
        gemma_tokenizer,
        160,
        dense=(Dense(128), Dense(64)),
        settings={
            "prompts": {
                "query": "task: search result | query: ",
                "document": "title: none | text: ",
                "Clustering": "task: clustering | query: ",
            }
        },
    ),
    "bert_reranker": reranker(
        "BertForSequenceClassification",
        BERT | ONE_LABEL | {"sbert_ce_default_activation_function": IDENTITY},
        bert_tokenizer,
        256,
        files=None,
    ),
    "xlm_roberta_reranker": reranker(
        "XLMRobertaForSequenceClassification",
        XLM_ROBERTA | ONE_LABEL,
        xlm_roberta_tokenizer,
        128,
        files=None,
    ),
    "modernbert_reranker": reranker(
        "ModernBertForSequenceClassification",
        MODERNBERT | ONE_LABEL,
        modernbert_tokenizer,
        160,
        files="current",
        settings={"activation_fn": IDENTITY},
    ),
    # Its tokenizer adds nothing, between the query and the document either.
    "qwen3_classifier": reranker(
        "Qwen3ForSequenceClassification",
        QWEN3 | ONE_LABEL | {"sentence_transformers": {"activation_fn": IDENTITY}},
        qwen_tokenizer,
        192,
        files=None,
    ),
    "qwen3_reranker": reranker(
        "Qwen3ForCausalLM",
        QWEN3,
        partial(qwen_tokenizer, JUDGE),
        192,
        files="current",
        settings={
            "activation_fn": IDENTITY,
            "prompts": {"query": "Answer the question."},
            "default_prompt_name": "query",
        },
    ),
}
EMBEDDERS = [name for name, tiny in TINY_ENCODERS.items() if tiny.task == "embed"]
RERANKERS = [name for name, tiny in TINY_ENCODERS.items() if tiny.task == "rerank"]

_CURRENT_TYPES = {
    "Transformer": "base.modules.transformer",
    "Pooling": "sentence_transformer.modules.pooling",
    "Dense": "base.modules.dense",
    "Normalize": "base.modules.normalize",
    "LogitScore": "cross_encoder.modules.logit_score",
}
_LEGACY_POOLING_KEYS = {
    "cls": "pooling_mode_cls_token",
    "mean": "pooling_mode_mean_tokens",
    "max": "pooling_mode_max_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


def write_tiny_encoder(name: str, folder: Path) -> Path:
    tiny, folder = TINY_ENCODERS[name], Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = _write_tokenizer(tiny, folder)
    with torch.random.fork_rng():
        torch.manual_seed(sum(name.encode()))
        _write_model(tiny, tokenizer, folder)
        if tiny.files:
            _write_modules(tiny, tokenizer, folder)
    for omitted in tiny.omitted:
        (folder / omitted).unlink()
    return folder


def _write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content, indent=2))


def _write_tokenizer(tiny, folder):
    tokenizer = tiny.tokenizer()
    assert len(tokenizer) <= VOCAB_SIZE
    # Legacy files give the length themselves, and their tokenizers claim more.
    tokenizer.model_max_length = 4096 if tiny.files == "legacy" else tiny.length
    tokenizer.save_pretrained(folder)
    if tiny.files == "legacy":  # left there by training, and ignored by transformers
        backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
        backend.enable_truncation(32)
        backend.enable_padding(
            pad_id=tokenizer.pad_token_id, pad_token=tokenizer.pad_token, length=32
        )
        backend.save(str(folder / "tokenizer.json"))
    return tokenizer


def _write_model(tiny, tokenizer, folder):
    ids = {
        "pad_token_id": tokenizer.pad_token_id,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    if tiny.config["model_type"] == "modernbert":
        cls, sep = tokenizer.cls_token_id, tokenizer.sep_token_id
        ids |= {"bos_token_id": cls, "cls_token_id": cls, "eos_token_id": sep, "sep_token_id": sep}
    config = {"architectures": [tiny.saved_class], "torch_dtype": "float32"} | tiny.config
    config |= {key: value for key, value in ids.items() if value is not None}
    _write_json(folder / "config.json", config)
    model = getattr(hf, tiny.saved_class)(hf.AutoConfig.from_pretrained(folder))
    _randomize(model)
    model.save_pretrained(folder)
    _write_json(folder / "config.json", config)  # since saving renames the published keys
    if tiny.config["model_type"] in ("bert", "mpnet") and tiny.files != "current":
        # Older releases of transformers saved this buffer of integers with the weights.
        tensors = load_file(folder / "model.safetensors")
        prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
        positions = torch.arange(config["max_position_embeddings"])[None]
        tensors = {key: tensor.clone() for key, tensor in tensors.items()}
        tensors[f"{prefix}embeddings.position_ids"] = positions
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@torch.no_grad()
def _randomize(model):
    is_gemma = model.config.model_type == "gemma3_text"
    for name, weight in model.named_parameters():
        if "relative_attention_bias" in name:
            weight.normal_(0, 1.5)
        elif name.endswith("bias"):
            weight.normal_(0, 0.1)
        elif weight.ndim == 1:
            weight.uniform_(0.7, 1.3)
            if name.endswith(("q_norm.weight", "k_norm.weight")):
                weight *= SHARPNESS
            elif is_gemma and ".post_" in name:
                weight /= 2
            weight -= is_gemma * 1.0  # which its norms add again
        elif re.search("embeddings|embed_tokens", name):
            weight.normal_(
                0, 0.125 if is_gemma else 0.5 if "word" in name or "tok_" in name else 0.3
            )
        else:
            weight.normal_(0, weight.shape[1] ** -0.5)
            if re.search(r"\.(query|key|q|k|q_proj|k_proj)\.", name):
                weight *= SHARPNESS
            elif "Wqkv" in name:
                weight[: len(weight) * 2 // 3] *= SHARPNESS
            elif re.search(r"output\.dense|\.(o|Wo|o_proj|down_proj)\.", name):
                weight /= 2  # or rounding errors grow with each layer, as in no trained model


def _write_modules(tiny, tokenizer, folder):
    """The files of sentence-transformers: modules.json, and the settings of each module."""
    is_current = tiny.files == "current"
    modules = []

    def add(kind, config=None):
        index = len(modules)
        path = f"{index}_{kind}" if index else ""
        package = _CURRENT_TYPES[kind] if is_current else "models"
        full_name = f"sentence_transformers.{package}.{kind}"
        modules.append({"idx": index, "name": str(index), "path": path, "type": full_name})
        if config:
            name = "config.json" if index else "sentence_bert_config.json"
            _write_json(folder / path / name, config)
        return folder / path

    add("Transformer", _transformer_settings(tiny))
    if tiny.saved_class.endswith("ForCausalLM"):
        yes, no = (tokenizer.get_vocab()[word] for word in ("yes", "no"))
        ids = {"true_token_id": yes, "false_token_id": no}
        add("LogitScore", ids | {"module_input_name": "causal_logits"})
    if tiny.task == "embed":
        add("Pooling", _pooling_settings(tiny))
        names = ("module_input_name", "module_output_name") if is_current else ()
        ends = dict.fromkeys(names, "sentence_embedding")
        width = tiny.config["hidden_size"] * len(tiny.pooling)
        for dense in tiny.dense:
            config = {"in_features": width, "out_features": dense.width, "bias": dense.bias}
            path = add("Dense", config | {"activation_function": dense.activation} | ends)
            tensors = {"linear.weight": torch.randn(dense.width, width) * width**-0.5}
            if dense.bias:
                tensors["linear.bias"] = torch.randn(dense.width) * 0.2
            save_file(tensors, path / "model.safetensors")
            width = dense.width
        if tiny.normalizes:
            add("Normalize", ends)
    _write_json(folder / "modules.json", modules)
    settings = {"__version__": {"sentence_transformers": "6.0.0" if is_current else "3.4.1"}}
    if is_current:
        settings["model_type"] = "SentenceTransformer" if tiny.task == "embed" else "CrossEncoder"
        prompts = {"query": "", "document": ""} if tiny.task == "embed" else {}
        settings |= {"prompts": prompts, "default_prompt_name": None}
    _write_json(folder / "config_sentence_transformers.json", settings | tiny.settings)


def _transformer_settings(tiny):
    if tiny.files == "legacy":
        return {"max_seq_length": tiny.length, "do_lower_case": tiny.lowers_case}
    if tiny.task == "embed":
        task, read, written = "feature-extraction", "last_hidden_state", "token_embeddings"
    elif tiny.saved_class.endswith("ForCausalLM"):
        task, read, written = "text-generation", "logits", "causal_logits"
    else:
        task, read, written = "sequence-classification", "logits", "scores"
    modalities = {"text": {"method": "forward", "method_output_name": read}}
    if task == "text-generation":
        modalities["message"] = modalities["text"] | {"format": "flat"}
    return {"transformer_task": task, "modality_config": modalities, "module_output_name": written}


def _pooling_settings(tiny):
    width = tiny.config["hidden_size"]
    if tiny.files == "current":
        modes = list(tiny.pooling) if len(tiny.pooling) > 1 else tiny.pooling[0]
        settings = {"embedding_dimension": width, "pooling_mode": modes}
    else:
        settings = {key: mode in tiny.pooling for mode, key in _LEGACY_POOLING_KEYS.items()}
        settings["word_embedding_dimension"] = width
    return settings | {"include_prompt": tiny.include_prompt}
