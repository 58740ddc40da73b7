"""A small tokenizer for each kind that embedders and rerankers are published with."""

import io
import json
import re
import string
from functools import cache

import sentencepiece
import transformers as hf
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from tokenizers.processors import TemplateProcessing

from tests.support.tiny_tokenizers import CORPUS, VOCAB_SIZE

WORDS = sorted(set(re.findall(r"[a-z]{2,}", CORPUS.lower())))


def _word_pieces(first, last=()):
    """Spelled out, because the library's trainer breaks its ties differently on each run."""
    letters = string.ascii_lowercase + string.digits
    endings = [f"##{ending}" for ending in (*letters, "ing", "ed", "er", "ly", "es")]
    pieces = [*first, *letters, *string.punctuation, *"你好世界", *endings, *WORDS, *last]
    return {piece: index for index, piece in enumerate(pieces)}


def bert_tokenizer():
    return hf.BertTokenizer(_word_pieces(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]))


def mpnet_tokenizer():
    first = ["<s>", "<pad>", "</s>", "<unk>", "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    return hf.MPNetTokenizer(_word_pieces(first, ["<mask>"]))


def _merges(split, first=(), alphabet=None):
    """The vocabulary and merges of a BPE, with room left for added tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = split
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE - 8,
        special_tokens=list(first),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet() if alphabet is None else alphabet,
        show_progress=False,
    )
    tokenizer.train_from_iterator([CORPUS, *["yes", "no", "\n\n"] * 9], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return {"vocab": model["vocab"], "merges": [tuple(pair) for pair in model["merges"]]}


def roberta_tokenizer():
    trained = _merges(pre_tokenizers.ByteLevel(False), ["<s>", "<pad>", "</s>", "<unk>"])
    trained["vocab"]["<mask>"] = len(trained["vocab"])
    return hf.RobertaTokenizer(**trained)


@cache
def _unigram_model():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*CORPUS.splitlines(), string.printable, "你好世界"]),
        model_writer=model,
        vocab_size=VOCAB_SIZE - 8,
        hard_vocab_limit=False,
        character_coverage=1.0,
        num_threads=1,
        minloglevel=2,
    )
    return ModelProto.FromString(model.getvalue())


def xlm_roberta_tokenizer():
    """As in the real one, the special tokens are also the Unigram model's likeliest pieces."""
    model = _unigram_model()
    pieces = [(piece.piece, piece.score) for piece in model.pieces[3:]]
    first = [(name, 0.0) for name in ("<s>", "<pad>", "</s>", "<unk>")]
    return hf.XLMRobertaTokenizer(
        [*first, *pieces, ("<mask>", 0.0)],
        _spm_precompiled_charsmap=model.normalizer_spec.precompiled_charsmap,
    )


def _with_template(tokenizer, single, pair):
    names = {piece for piece in f"{single} {pair}".split() if not piece.startswith("$")}
    ids = [(name, tokenizer.convert_tokens_to_ids(name)) for name in sorted(names)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single, pair, ids)
    return tokenizer


def modernbert_tokenizer():
    backend = Tokenizer(models.BPE(**_merges(pre_tokenizers.ByteLevel(False))))
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(False)
    backend.decoder = decoders.ByteLevel()
    names = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "cls", "sep", "pad", "mask")}
    backend.add_special_tokens(list(names.values()))
    backend.add_tokens(["    "])  # runs of spaces are added tokens, though not special ones
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, model_input_names=["input_ids", "attention_mask"], **names
    )
    return _with_template(tokenizer, "[CLS] $A [SEP]", "[CLS] $A [SEP] $B [SEP]")


def qwen_tokenizer(chat_template=None, ends_texts=False):
    tokenizer = hf.Qwen2Tokenizer(
        **_merges(pre_tokenizers.ByteLevel(False)), eos_token="<|im_end|>", unk_token=None
    )
    tokenizer.add_tokens(["<|im_start|>"], special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = chat_template
    if ends_texts:
        _with_template(tokenizer, "$A <|endoftext|>", "$A $B <|endoftext|>")
    return tokenizer


def gemma_tokenizer():
    first = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *(f"<0x{n:02X}>" for n in range(256))]
    trained = _merges(pre_tokenizers.Metaspace(prepend_scheme="never"), first, alphabet=[])
    tokenizer = hf.GemmaTokenizer(**trained)
    return _with_template(tokenizer, "<bos> $A <eos>", "<bos> $A <eos> <bos> $B <eos>")
