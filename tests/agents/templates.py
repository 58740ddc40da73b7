"""Holds a folder of published templates to transformers: python -m tests.agents.templates DIR"""

import re
import sys
from pathlib import Path

from kvrelay.core.errors import KvrelayError
from tests.agents.dialects import Dialect, speaker
from tests.agents.histories import CHATS, reference_ids

# A template does not come with its tokenizer, so whatever looks like a special token is one.
_SPECIAL = re.compile(r"<[|｜][^\s<>]+>|<[^\s<>]+\|>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]")


def verdict(prompter, reference, chat):
    try:
        ids = list(prompter.prompt(chat).token_ids)
    except KvrelayError as error:
        return f"REFUSED ({error})"
    if prompter.tool_format == "plain":
        return "taken"
    try:
        return "same" if ids == reference_ids(reference, chat, prompter.tool_format) else "DIFFERS"
    except Exception:
        return "taken"  # and transformers refuses it


def main():
    for path in sorted(Path(sys.argv[1]).rglob("*.jinja")):
        template = path.read_text()
        specials = tuple(sorted(set(_SPECIAL.findall(template))))
        prompter, reference = speaker(Dialect("", template, specials))
        verdicts = [verdict(prompter, reference, chat) for chat in CHATS.values()]
        print(f"{path.stem}: {prompter.tool_format}:", *verdicts)


if __name__ == "__main__":
    main()
