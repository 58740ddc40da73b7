"""examples/ask_documents.py, run as a user runs it."""

import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from kvrelay.client import Client
from tests.client.conftest import scripted  # noqa: F401
from tests.support.cluster import PATIENCE, PATIENT, Cluster

EXAMPLE = Path(__file__).parents[2] / "examples/ask_documents.py"
QUESTION = "What is the code for the gate?"
PASSAGES = {
    "garden/gate.md": ["The gate is green.", "The code for the gate is 7319."],
    "kitchen.txt": ["Bread needs yeast.", "The oven takes ten minutes to heat.", "Cats purr."],
}


def ask(folder, embedder, reranker, chat):
    """The answer, and the lines that give its sources."""
    for name, paragraphs in PASSAGES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("\n\n".join(paragraphs), "utf-8-sig", newline="\r\n")
    flags = "--embedder", embedder, "--reranker", reranker, "--chat", chat
    command = [sys.executable, EXAMPLE, folder, QUESTION, *flags]
    output = subprocess.check_output(command, text=True, timeout=PATIENCE)
    answer, _, sources = output.rpartition("\n\nSources:\n")
    return answer, sources.splitlines()


def test_the_chat_model_gets_the_best_passages(
    embedder_server,
    reranker_server,
    scripted,  # noqa: F811
    tmp_path,
):
    answer, sources = ask(
        tmp_path, embedder_server.address, reranker_server.address, scripted.address
    )
    quotes = {text: f"[{name}] {text}" for name, texts in PASSAGES.items() for text in texts}
    with Client(reranker_server.address) as reranker:
        best = reranker.rerank(QUESTION, list(quotes), top_n=3).results
    assert sources == [list(quotes.values())[each.index] for each in best]
    prompt = scripted.requests[0].chat.messages[-1].parts[0].text
    assert all(text in prompt for text in [*sources, QUESTION])
    assert answer == "one two"


@pytest.mark.slow
def test_real_models_find_the_answer(exported, tmp_path_factory, tmp_path):
    models = (
        "sentence-transformers/all-MiniLM-L6-v2",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    )
    with ExitStack() as stack:
        addresses = []
        for model in models:
            cluster = Cluster(exported(model).path, tmp_path_factory.mktemp("logs"))
            stack.enter_context(cluster).start(prefill=0, gateway_flags=PATIENT)
            addresses.append(cluster.gateway.address)
        answer, sources = ask(tmp_path, *addresses)
    assert sources[0] == "[garden/gate.md] The code for the gate is 7319."
    assert "7319" in answer
