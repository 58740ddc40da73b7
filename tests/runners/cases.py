"""What the runner tests share."""

import subprocess
import sys

from kvrelay.runner import GenerationConfig

BACKENDS = ("eager", "exported", "executorch")
CHUNK = 16
PROMPT = "The quick brown fox jumps over"


def greedy(count=6, **changes):
    settings = {"echo": False, "temperature": 0, "max_new_tokens": count, "ignore_eos": True}
    return GenerationConfig(**settings | changes)


def chosen_logprobs(generation):
    return [each.chosen for each in generation.logprobs]


def kvrelay(*arguments):
    command = [sys.executable, "-m", "kvrelay.cli", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)


def watch_passes(monkeypatch, runner, on_pass=lambda: None):
    """Records the (start, length) of every pass through the model's layers."""
    runner.load()
    session, passes = runner._conversation.session, []

    def watch(owner, name, span):
        original = getattr(owner, name)

        def watched(*arguments):
            passes.append(span(*arguments))
            on_pass()
            return original(*arguments)

        monkeypatch.setattr(owner, name, watched)

    if hasattr(session, "engine"):
        watch(session.engine.decoder, "forward", lambda s: (s[0].start, len(s[0].token_ids)))
    else:
        watch(type(session._program), "logits", lambda _, ids, start: (start, len(ids)))
    return passes
