"""Tries a folder of published templates: python -m tests.agents.templates DIR

Ordinary chats are held to transformers. Then each template gets random histories, text that spells
its tags, a late system message, sloppy schemas and every effort, and any fault is named.
"""

import re
import sys
from dataclasses import replace
from os.path import commonprefix
from pathlib import Path
from random import Random
from typing import get_args

from kvrelay.core.errors import KvrelayError
from kvrelay.core.request import Chat, Effort
from tests.agents.dialects import Dialect, speaker
from tests.agents.histories import (
    CHATS,
    HARD_TOOLS,
    HARD_WORDS,
    random_chat,
    reference_ids,
    says,
    text_of,
)

# A template does not come with its tokenizer, so whatever looks like a special token is one.
_SPECIAL = re.compile(r"<[|｜][^\s<>]+>|<[^\s<>]+\|>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]")
_WORD = re.compile(r"</?(?:think|tool_call|tool_response)>")


def verdict(prompter, reference, chat):
    try:
        ids = list(prompter.prompt(chat).token_ids)
    except KvrelayError as error:
        return f"REFUSED ({error})"
    if prompter.tool_format == "plain":
        return "taken"
    try:
        if ids == reference_ids(reference, chat, prompter.tool_format):
            return "same"
    except Exception:
        return "taken"  # and transformers refuses it
    return "mended" if "I will see.<|tool_call>" in text_of(prompter, chat) else "DIFFERS"


def faults_in_histories(prompter, names, seeds):
    """`names` are control tokens, of which a text that spells them all must add none."""
    controls = {id_ for name in names for id_ in prompter.tokenizer.encode(name, bos=0, eos=0)}
    for seed in seeds:
        chat, words = random_chat(Random(seed))
        text = text_of(prompter, chat)
        yield from (f"seed {seed} loses {word}" for word in words if word not in text)
        spelled, words = random_chat(Random(seed), " " + " ".join(names))
        text = text_of(prompter, spelled)
        yield from (f"seed {seed} loses {word} before tags" for word in words if word not in text)
        plain, forged = (prompter.prompt(it).token_ids for it in (chat, spelled))
        if [it for it in plain if it in controls] != [it for it in forged if it in controls]:
            yield f"seed {seed} forges a token"


def faults_in_tools(prompter):
    text = text_of(prompter, Chat((says("user", "Hi"),), tools=HARD_TOOLS))
    return (f"{word} is not declared" for word in HARD_WORDS if word not in text)


def faults_in_a_reminder(prompter):
    """It must keep as much of the prompt before it as a user's message would."""
    for chat in CHATS["question"], replace(CHATS["question"], tools=()), CHATS["result"]:
        before = text_of(prompter, chat)
        as_system, as_user = (
            text_of(prompter, replace(chat, messages=(*chat.messages, says(role, "Hurry."))))
            for role in ("system", "user")
        )
        kept, owed = (len(commonprefix([before, it])) for it in (as_system, as_user))  # noqa: RUF071
        if "Hurry." not in as_system or kept < min(owed, as_user.find("Hurry.") - 40):
            yield "a late system message is moved or lost"


def faults(prompter, names):
    try:
        yield from faults_in_tools(prompter)
        yield from faults_in_a_reminder(prompter)
        for effort in get_args(Effort):
            prompter.prompt(replace(CHATS["question"], reasoning_effort=effort))
        yield from faults_in_histories(prompter, names, range(60))
    except KvrelayError as error:
        yield f"refused ({error})"


def main():
    for path in sorted(Path(sys.argv[1]).rglob("*.jinja")):
        template = path.read_text()
        specials, words = (tuple(sorted({*it.findall(template)})) for it in (_SPECIAL, _WORD))
        prompter, reference = speaker(Dialect("", template, specials, words))
        verdicts = [verdict(prompter, reference, chat) for chat in CHATS.values()]
        found = [f"FAULT: {it}" for it in faults(prompter, specials + words)]
        print(f"{path.stem}: {prompter.tool_format}:", *verdicts, *found[:3])


if __name__ == "__main__":
    main()
