"""Every family of encoder, and every head, against sentence-transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from kvrelay.cli.main import app
from kvrelay.core.errors import ModelError
from kvrelay.runner import Embedder
from tests.support.tiny_encoders import EMBEDDERS, RERANKERS, assert_close, words

QUERY = "Why does water freeze?"
# The longest is cut by every model, and so has a token at each position.
TEXTS = [
    "cat",
    "The quick brown fox jumps over the lazy dog.",
    "Où est le café? 你好，世界",
    'def first(items):\n    return {"name": 1}\n',
    *(words(count, seed=count) for count in (7, 20, 63, 100, 700)),
]


def cosines(ours, expected):
    lengths = np.linalg.norm(ours, axis=1) * np.linalg.norm(expected, axis=1)
    return (ours * expected).sum(axis=1) / lengths


def expected_scores(reference):
    return reference.predict([(QUERY, text) for text in TEXTS])


@pytest.mark.parametrize("name", EMBEDDERS)
def test_eager_gives_the_references_vectors(runner_of, reference_of, name):
    vectors = runner_of(name, "eager").embed(TEXTS, truncate=True).vectors
    assert vectors.dtype == np.float32
    assert_close(vectors, reference_of(name).encode(TEXTS))


@pytest.mark.parametrize("name", EMBEDDERS)
def test_int8_vectors_stay_close(runner_of, reference_of, name):
    vectors = runner_of(name).embed(TEXTS, truncate=True).vectors
    expected = reference_of(name).encode(TEXTS)
    assert (vectors.dtype, vectors.shape) == (np.float32, expected.shape)
    assert cosines(vectors, expected).min() >= 0.998
    lengths = [np.linalg.norm(each, axis=1) for each in (vectors, expected)]
    np.testing.assert_allclose(*lengths, rtol=0.02)


@pytest.mark.parametrize("name", RERANKERS)
def test_eager_gives_the_references_scores(runner_of, reference_of, name):
    scores = runner_of(name, "eager").rerank(QUERY, TEXTS).scores
    assert_close(scores, expected_scores(reference_of(name)))


@pytest.mark.parametrize("name", RERANKERS)
def test_int8_scores_stay_close(runner_of, reference_of, name):
    scores = runner_of(name).rerank(QUERY, TEXTS).scores
    expected = expected_scores(reference_of(name))
    assert np.abs(scores - expected).max() <= 0.1 * np.ptp(expected)
    assert np.corrcoef(scores, expected)[0, 1] >= 0.99


def test_a_folder_its_export_and_its_cached_bundle_are_one_model(encoder_of, runner_of, tmp_path):
    folder, out = str(encoder_of("bert_dense")), str(tmp_path / "bundle")
    result = CliRunner().invoke(app, ["export", folder, "--out", out], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    expected = runner_of("bert_dense").embed(TEXTS[:4]).vectors
    for model in folder, out:
        assert Embedder(model, threads=1).embed(TEXTS[:4]).vectors.tobytes() == expected.tobytes()


@pytest.mark.parametrize("name", ["roberta", "embedding_gemma"])
def test_a_model_that_the_reference_saved_again_gives_its_vectors(
    reference_of, exported, tmp_path, name
):
    from sentence_transformers import SentenceTransformer

    reference_of(name).save(str(tmp_path), create_model_card=False)
    expected = SentenceTransformer(str(tmp_path), local_files_only=True).encode_query(TEXTS)
    embedder = Embedder(exported(tmp_path, "eager").path, threads=1)
    assert_close(embedder.embed(TEXTS, "query", truncate=True).vectors, expected)


def test_the_rarer_modules_give_the_references_vectors(reference_of, exported, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    transformer, pooling, _ = reference_of("bert")
    torch.manual_seed(0)
    norm = modules.LayerNorm(32)
    for weight in norm.parameters():
        torch.nn.init.uniform_(weight, 0.5, 1.5)
    head = [
        modules.Dense(64, 64, activation_function=torch.nn.GELU(), use_residual=True),
        modules.Dropout(0.5),
        modules.Normalize(),
        modules.Dense(64, 32, activation_function=torch.nn.ReLU(), use_residual=True),
        norm,
    ]
    reference = SentenceTransformer(modules=[transformer, pooling, *head], truncate_dim=24)
    reference.save(str(tmp_path), create_model_card=False)
    embedder = Embedder(exported(tmp_path, "eager").path, threads=1)
    assert_close(embedder.embed(TEXTS, truncate=True).vectors, reference.encode(TEXTS))


@pytest.mark.parametrize(
    ("file", "key", "value", "named"),
    [
        ("config.json", "position_embedding_type", "relative_key", "relative_key"),
        ("config.json", "is_decoder", True, "is_decoder"),
        ("1_Pooling/config.json", "pooling_mode", "median", "median"),
        ("2_Dense/config.json", "activation_function", "torch.nn.Softsign", "Softsign"),
        ("sentence_bert_config.json", "query_length", 32, "query_length"),
        ("modules.json", 3, {"path": "", "type": "sentence_transformers.models.LSTM"}, "LSTM"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(
    encoder_of, exported, tmp_path, file, key, value, named
):
    folder = shutil.copytree(encoder_of("bert_dense"), tmp_path / "model")
    settings = json.loads((folder / file).read_text())
    settings[key] = value
    (folder / file).write_text(json.dumps(settings))
    with pytest.raises(ModelError, match=named):
        exported(folder, "eager")
