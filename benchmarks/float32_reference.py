"""Stores transformers' float32 log probabilities of a text, in llama-perplexity's format.

That program's `--kl-divergence` and `benchmarks.divergence` can then score a GGUF and a bundle
against one reference that is neither engine's own.
"""

import argparse
from pathlib import Path

import transformers

from benchmarks import divergence
from benchmarks.quality import PEER_WINDOW, load_reference, text_logits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face id or folder")
    parser.add_argument("text", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--windows", type=int, default=4, help=f"of {PEER_WINDOW} tokens each")
    arguments = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    text = arguments.text.read_text(encoding="utf-8-sig")
    ids = tokenizer.encode(text, add_special_tokens=False)
    needed = arguments.windows * PEER_WINDOW
    if len(ids) < needed:
        parser.error(f"{arguments.text} has {len(ids)} tokens, and the windows need {needed}")
    # llama-perplexity puts the model's first token, if it has one, in place of each window's own.
    first = tokenizer.encode("")[:1]
    starts = range(0, needed, PEER_WINDOW)
    windows = [(*first, *ids[start + len(first) : start + PEER_WINDOW]) for start in starts]
    reference = load_reference(arguments.model)
    logits = [text_logits(reference, window) for window in windows]
    divergence.store_windows(arguments.out, windows, logits)


if __name__ == "__main__":
    main()
