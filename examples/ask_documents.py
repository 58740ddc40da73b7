"""Answers a question from a folder of .md and .txt files: index, retrieve, rerank and answer.

Usage: kvrelay serve sentence-transformers/all-MiniLM-L6-v2 --port 50061 --http-port 8001
       kvrelay serve cross-encoder/ms-marco-MiniLM-L6-v2 --port 50062 --http-port 8002
       kvrelay serve ibm-granite/granite-4.0-350m
       python examples/ask_documents.py FOLDER "QUESTION"
"""

import argparse
import re
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kvrelay.client import Client, ClientError

PASSAGE_CHARACTERS = 600  # about 150 tokens of English; all-MiniLM-L6-v2 takes 256
RETRIEVED = 20  # vectors are cheap to compare, so they choose the candidates
QUOTED = 3  # the reranker reads each candidate with the question, and chooses these
SYSTEM = "Answer the question from the passages. If they do not have the answer, say so."


@dataclass(frozen=True)
class Passage:
    file: Path
    text: str


def read_passages(folder: Path) -> list[Passage]:
    """Each paragraph is a passage, and a long one is several."""
    passages = []
    for file in sorted(folder.rglob("*")):
        if file.suffix.lower() in (".md", ".txt") and file.is_file():
            try:
                paragraphs = re.split(r"\n\s*\n", file.read_text(encoding="utf-8-sig"))
            except UnicodeDecodeError:
                sys.exit(f"ask_documents: {file} is not UTF-8 text")
            passages += [
                Passage(file.relative_to(folder), text)
                for paragraph in paragraphs
                for text in textwrap.wrap(paragraph, PASSAGE_CHARACTERS)
            ]
    return passages


class Index:
    """The passages and their vectors. A program that asks many questions builds it once."""

    def __init__(self, embedder: Client, passages: list[Passage]) -> None:
        self.embedder, self.passages = embedder, passages
        texts = [passage.text for passage in passages]
        embeddings = embedder.embed(texts, input_type="document", truncate=True)
        if cut := len(embeddings.truncated):
            print(f"Passages that are indexed only by their start: {cut}", file=sys.stderr)
        vectors = np.array(embeddings.vectors, np.float32)
        self.vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def nearest(self, question: str) -> list[Passage]:
        (query,) = self.embedder.embed([question], input_type="query").vectors
        return [self.passages[i] for i in np.argsort(-(self.vectors @ query))[:RETRIEVED]]


def ask(question: str, index: Index, reranker: Client, chat: Client) -> None:
    candidates = index.nearest(question)
    ranking = reranker.rerank(question, [passage.text for passage in candidates], top_n=QUOTED)
    best = [candidates[result.index] for result in ranking.results]
    quotes = "\n".join(f"[{passage.file}] {passage.text}" for passage in best)
    prompt = f"Passages:\n{quotes}\n\nQuestion: {question}"
    answer = chat.generate(prompt, system=SYSTEM, temperature=0, max_tokens=200)
    print(f"{answer.text}\n\nSources:\n{quotes}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Answer a question from a folder of documents.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("question")
    for name, port in ("embedder", 50061), ("reranker", 50062), ("chat", 50051):
        parser.add_argument(f"--{name}", metavar="HOST:PORT", default=f"127.0.0.1:{port}")
    args = parser.parse_args()
    if not (passages := read_passages(args.folder)):
        sys.exit(f"ask_documents: found no text in .md or .txt files under {args.folder}")
    with (
        Client(args.embedder) as embedder,
        Client(args.reranker) as reranker,
        Client(args.chat) as chat,
    ):
        ask(args.question, Index(embedder, passages), reranker, chat)


if __name__ == "__main__":
    try:
        main()
    except (ClientError, OSError) as error:
        sys.exit(f"ask_documents: {error}")
