"""How texts become tokens: prompts, lengths, special tokens and limits.

These run float32 weights, on which one wrong token moves a result far past the tolerance.
"""

import numpy as np
import pytest
import torch

from kvrelay.core import limits
from kvrelay.core.errors import InvalidRequestError, KvrelayError
from kvrelay.runner import Embedder, Reranker, TextLLMRunner
from tests.support.tiny_encoders import EMBEDDERS, RERANKERS, TINY_ENCODERS, assert_close, words

AWKWARD = [
    "  Spaces before and after  ",
    "UPPER lower İstanbul ΟΔΟΣ",
    "tabs\tand\r\nlines\n\n    indented\n",
    "cafe\u0301 café ﬁne ２０２４",
    "a control\x00\x07 character, a zero\u200bwidth and an emoji 🙂",
    "{query} {text} {{0}} }{",
    "x" * 110,
    " ",
]
QUERY = "which planet is largest"


def tokens_read(reference, inputs, prompt_name=None):
    prompt = reference.prompts.get(prompt_name or reference.default_prompt_name)
    return int(reference.preprocess(inputs, prompt=prompt)["attention_mask"].sum())


@pytest.fixture
def embedder(runner_of):
    return runner_of("bert", "eager")


@pytest.fixture
def reranker(runner_of):
    return runner_of("bert_reranker", "eager")


@pytest.mark.parametrize("name", EMBEDDERS)
def test_awkward_and_empty_texts_get_the_references_tokens(runner_of, reference_of, name):
    texts = [*AWKWARD, ""]
    ours = runner_of(name, "eager").embed(texts)
    assert ours.prompt_tokens == tokens_read(reference_of(name), texts)
    assert_close(ours.vectors, reference_of(name).encode(texts))
    assert list(ours.truncated) == []


@pytest.mark.parametrize("name", RERANKERS)
def test_awkward_and_empty_documents_get_the_references_tokens(runner_of, reference_of, name):
    documents, reference = [*AWKWARD, ""], reference_of(name)
    for query in QUERY, AWKWARD[0]:
        pairs = [(query, document) for document in documents]
        ours = runner_of(name, "eager").rerank(query, documents)
        assert ours.prompt_tokens == tokens_read(reference, pairs)
        assert_close(ours.scores, reference.predict(pairs))


def test_a_pair_with_no_tokens_at_all_is_refused(runner_of):
    with pytest.raises(InvalidRequestError, match=r"^document 1 "):
        runner_of("qwen3_classifier", "eager").rerank("", ["cat", ""])


@pytest.mark.parametrize("input_type", ["query", "document"])
@pytest.mark.parametrize(
    "name", ["bert", "bert_every_pooling", "roberta", "qwen3", "embedding_gemma"]
)
def test_queries_and_documents_get_their_prompts(runner_of, reference_of, name, input_type):
    texts, reference = ["cat", " Leading space", words(30), words(300)], reference_of(name)
    ours = runner_of(name, "eager").embed(texts, input_type=input_type, truncate=True)
    assert ours.prompt_tokens == tokens_read(reference, texts, input_type)
    assert_close(ours.vectors, getattr(reference, f"encode_{input_type}")(texts))
    assert list(ours.truncated) == [3]


def test_another_prompt_is_chosen_by_its_name(runner_of, reference_of):
    embedder, reference = runner_of("embedding_gemma", "eager"), reference_of("embedding_gemma")
    ours = embedder.embed(["cat"], input_type="Clustering")
    assert_close(ours.vectors, reference.encode(["cat"], prompt_name="Clustering"))
    with pytest.raises(InvalidRequestError, match=r"poem.*Clustering|Clustering.*poem"):
        embedder.embed(["cat"], input_type="poem")


def test_a_text_past_the_length_is_refused_with_its_index_and_both_lengths(embedder):
    texts = ["cat"] * 17 + [words(298), words(400)]
    message = r"^text 17 has 300 tokens, and the model takes 256\b.*truncate"
    with pytest.raises(InvalidRequestError, match=message):
        embedder.embed(texts)


def test_a_text_is_cut_only_if_it_does_not_fit(embedder):
    assert embedder.embed([words(254)]).prompt_tokens == 256
    with pytest.raises(InvalidRequestError, match=r"^text 0 has 257 tokens"):
        embedder.embed([words(255)])
    ours = embedder.embed([words(255), "cat", words(254), words(20_000)], truncate=True)
    assert (list(ours.truncated), ours.prompt_tokens) == ([0, 3], 3 * 256 + 3)
    assert_close(ours.vectors[[0, 3]], ours.vectors[[2, 2]])


def test_a_prompt_counts_towards_the_length(runner_of):
    embedder = runner_of("bert_every_pooling", "eager")
    assert embedder.embed([words(123)], input_type="query").prompt_tokens == 128
    with pytest.raises(
        InvalidRequestError, match=r"^text 0 has 129 tokens, and the model takes 128"
    ):
        embedder.embed([words(124)], input_type="query")


@pytest.mark.parametrize("name", EMBEDDERS)
def test_each_embedder_takes_as_many_tokens_as_the_reference(runner_of, reference_of, name):
    length = reference_of(name).max_seq_length
    assert length == TINY_ENCODERS[name].length
    with pytest.raises(InvalidRequestError, match=rf"^text 1 has \d+ tokens.* takes {length}\b"):
        runner_of(name, "eager").embed(["cat", words(700)])


@pytest.mark.parametrize("query_words", [3, 40, 127, 300])
@pytest.mark.parametrize("name", RERANKERS)
def test_a_long_pair_is_cut_as_the_reference_cuts_it(runner_of, reference_of, name, query_words):
    query, reference = words(query_words), reference_of(name)
    documents = [words(count, seed=1) for count in (1, 45, 126, 127, 128, 299, 300, 301)]
    pairs = [(query, document) for document in documents]
    if name == "qwen3_reranker" and len(set(reference.predict(pairs).round(4))) == 1:
        # The reference has cut off every document, and so its scores mean nothing.
        with pytest.raises(InvalidRequestError, match="leaves none for a document"):
            runner_of(name, "eager").rerank(query, documents)
        return
    ours = runner_of(name, "eager").rerank(query, documents)
    assert ours.prompt_tokens == tokens_read(reference, pairs)
    assert_close(ours.scores, reference.predict(pairs))
    whole = reference.preprocess(
        pairs,
        prompt=reference.prompts.get(reference.default_prompt_name),
        processing_kwargs={"text": {"max_length": 100_000}},
    )
    is_cut = whole["attention_mask"].sum(dim=1) > reference.max_seq_length
    assert list(ours.truncated) == np.flatnonzero(is_cut).tolist()


def test_a_long_pair_is_refused_if_truncation_is_off(reranker):
    assert reranker.rerank(QUERY, [words(249)], truncate=False).prompt_tokens == 256
    message = r"^document 17 .*\b300 tokens.* the model takes 256\b"
    with pytest.raises(InvalidRequestError, match=message):
        reranker.rerank(QUERY, ["cat"] * 17 + [words(293)], truncate=False)


def test_documents_can_be_cut_shorter_than_the_model_needs(reranker, reference_of):
    documents = [words(9), words(10), words(11), words(400)]
    ours = reranker.rerank(words(30, seed=1), documents, max_tokens_per_document=10)
    pairs = [(words(30, seed=1), words(count)) for count in (9, 10, 10, 10)]
    assert_close(ours.scores, reference_of("bert_reranker").predict(pairs))
    assert list(ours.truncated) == [2, 3]
    with pytest.raises(InvalidRequestError, match="max_tokens_per_doc"):
        reranker.rerank(QUERY, documents, max_tokens_per_document=0)


def test_a_document_in_a_chat_template_can_be_cut_shorter_too(runner_of, reference_of):
    reference, document = reference_of("qwen3_reranker"), words(20)
    kept = reference.tokenizer.decode(reference.tokenizer.encode(document)[:6])
    ours = runner_of("qwen3_reranker", "eager").rerank(
        QUERY, ["a", document], max_tokens_per_document=6
    )
    assert_close(ours.scores, reference.predict([(QUERY, "a"), (QUERY, kept)]))
    assert list(ours.truncated) == [1]


@pytest.mark.parametrize(
    ("name", "typed"),
    [
        ("bert", "one [SEP] two [CLS] [MASK]"),
        ("mpnet", "one </s> two <pad> <mask>"),
        ("roberta", "one </s> two <pad> <mask>"),
        ("modernbert", "one [SEP] two [PAD]"),
        ("qwen3", "one <|endoftext|> two <|im_end|>"),
        ("embedding_gemma", "one <eos> two <bos>"),
    ],
)
def test_special_tokens_that_a_user_types_stay_text(runner_of, reference_of, name, typed):
    reference = reference_of(name)
    features = reference.tokenizer([typed], split_special_tokens=True, return_tensors="pt")
    ours = runner_of(name, "eager").embed([typed])
    assert ours.prompt_tokens == features["input_ids"].numel() > tokens_read(reference, [typed])
    with torch.no_grad():
        assert_close(ours.vectors, reference(dict(features))["sentence_embedding"])


@pytest.mark.parametrize(
    ("name", "typed", "count"),
    [
        ("bert_reranker", "[SEP]", 5),
        # A Unigram model has them among its pieces, and would find them again.
        ("xlm_roberta_reranker", "</s>", 3),
        ("qwen3_reranker", "<|im_end|>", 5),
    ],
)
def test_a_pair_cannot_forge_its_own_end(runner_of, name, typed, count):
    """As text, each takes at least `count` tokens. As a special token, it would take fewer."""
    reranker = runner_of(name, "eager")
    plain = reranker.rerank("cat", ["dog"]).prompt_tokens
    assert reranker.rerank("cat", [f"dog{typed}"]).prompt_tokens >= plain + count
    assert reranker.rerank(f"cat{typed}", ["dog"]).prompt_tokens >= plain + count


@pytest.mark.parametrize("name", ["bert", "bert_dense", "modernbert"])
def test_dimensions_keeps_the_first_values(runner_of, reference_of, name):
    texts = ["cat", words(20)]
    expected = reference_of(name).encode(
        texts, truncate_dim=16, normalize_embeddings=TINY_ENCODERS[name].normalizes
    )
    assert_close(runner_of(name, "eager").embed(texts, dimensions=16).vectors, expected)


def test_dimensions_must_be_within_the_models(embedder):
    whole = embedder.embed(["cat"]).vectors
    assert embedder.embed(["cat"], dimensions=64).vectors.tobytes() == whole.tobytes()
    for dimensions, bound in (0, 1), (-1, 1), (65, 64):
        with pytest.raises(InvalidRequestError, match=rf"^dimensions .*\b{bound}\b"):
            embedder.embed(["cat"], dimensions=dimensions)


def test_a_text_that_is_not_unicode_is_refused_by_its_index(embedder, reranker):
    with pytest.raises(InvalidRequestError, match=r"^text 1 "):
        embedder.embed(["cat", "half a pair \ud83d"])
    with pytest.raises(InvalidRequestError, match=r"^document 1 "):
        reranker.rerank(QUERY, ["cat", "half a pair \ud83d"])


def test_a_caller_in_process_gives_any_number_of_texts(runner_of):
    for count in 0, limits.MAX_EMBED_TEXTS + 1:
        assert runner_of("bert").embed(["cat"] * count).vectors.shape == (count, 64)
    assert runner_of("bert").embed("one string").vectors.shape == (1, 64)
    assert runner_of("bert_reranker").rerank(QUERY, []).scores.shape == (0,)


def test_a_text_is_cut_by_its_tokens_however_few_its_first_characters_have(embedder):
    sparse = words(300).replace(" ", " " * 40)
    ours = embedder.embed([sparse, " " * 50_000 + "cat"], truncate=True)
    assert_close(ours.vectors, embedder.embed([words(254), "cat"]).vectors)
    assert list(ours.truncated) == [0]


def test_a_model_of_another_kind_names_the_class_to_use(
    embedder_bundle, reranker_bundle, bundle_of
):
    bundles = {
        "Embedder": embedder_bundle,
        "Reranker": reranker_bundle,
        "Runner": bundle_of("llama", "eager").path,
    }
    calls = {
        "Embedder": lambda path: Embedder(path, threads=1).embed(["cat"]),
        "Reranker": lambda path: Reranker(path, threads=1).rerank("cat", ["dog"]),
        "Runner": lambda path: TextLLMRunner(path, threads=1).load(),
    }
    for right, path in bundles.items():
        for wrong in calls.keys() - {right}:
            with pytest.raises(KvrelayError, match=right):
                calls[wrong](path)


@pytest.mark.parametrize("name", ["bert", "roberta", "xlm_roberta", "embedding_gemma"])
def test_a_text_of_many_slices_is_counted_as_the_reference_counts_it(runner_of, reference_of, name):
    text = words(20_000) + " 你好世界" * 9000
    count = len(reference_of(name).tokenizer(text)["input_ids"])
    with pytest.raises(InvalidRequestError, match=f"text 0 has {count} tokens"):
        runner_of(name).embed([text])


def test_a_huge_word_that_cannot_be_sliced_is_refused_unless_it_is_cut(runner_of):
    embedder, text = runner_of("xlm_roberta"), "你好世界" * 250_000
    with pytest.raises(InvalidRequestError, match="no break between words"):
        embedder.embed([text])
    assert embedder.embed([text], truncate=True).truncated == [0]
