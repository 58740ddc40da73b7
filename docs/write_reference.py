"""Writes reference.md from the real command line and limits. Run it with `make reference`."""

import inspect
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import Enum
from pathlib import Path
from typing import Any

import typer.main
from typer.core import TyperCommand

from kvrelay.cli.main import app
from kvrelay.core import limits
from kvrelay.core.sampling import BIAS_RANGE, NUMBER_OPTIONS

PAGE = Path(__file__).with_name("reference.md")

Row = tuple[str, ...]

INTRODUCTION = """\
# Reference

Every command, flag, variable, sampling option and size limit. `make reference` writes this page
from the code.

Answers go to standard output, and progress and logs to standard error. The exit status is 0 for
success, 1 for a failure, which one line explains, and 2 for a command line that cannot be parsed.
A flag overrides its variable."""

VARIABLES = {
    "KVRELAY_API_KEYS": "The keys that a gateway accepts, separated by commas.",
    "KVRELAY_CLUSTER_SECRET": "The secret that a cluster's gateways and workers share, of at least "
    "16 characters.",
    "KVRELAY_CACHE": "Where exported bundles are kept. Default: `kvrelay` in `$XDG_CACHE_HOME` or "
    "`~/.cache`.",
}

SAMPLING = """\
Each has the same name in gRPC's `SamplingParams`, the Python client, an HTTP body and a runner's
`GenerationConfig`, and as a flag with hyphens. [The model's own defaults](api.md#sampling-defaults)
come before those here."""

LIMITS = {
    "max_embed_texts": "Texts in one request to embed.",
    "max_rerank_documents": "Documents in one request to rerank.",
    "max_encoded_characters": "All the texts of one such request. A query counts once for each "
    "document.",
    "max_encoded_tokens": "The same, after any truncation.",
    "max_calibration_bytes": "The file that `--calibration` names.",
    "max_request_bytes": "One gRPC message or HTTP body. Base64 makes an image a third larger.",
    "max_small_request_bytes": "A request up to this size is admitted even when the memory for "
    "uploads or prompts is full.",
    "max_upload_seconds": "Time to upload one whole gRPC message or HTTP body.",
    "max_crowded_upload_seconds": "Time to upload a gRPC message while another request is waiting "
    "for its slot.",
    "max_uploading_bytes": "All the HTTP bodies that are arriving at a gateway.",
    "max_parse_seconds": "CPU time to parse one large message or body.",
    "max_parse_memory_bytes": "Memory to parse one large message or body.",
    "max_idle_seconds": "A connection with no request, or with only part of a header.",
    "max_idle_http_connections": "HTTP connections that have not sent a whole request. Past this, "
    "the one that has been silent longest is closed.",
    "max_grpc_connections": "Connections to a gateway's gRPC port.",
    "max_grpc_handshake_seconds": "A gRPC connection that has not begun to speak HTTP/2.",
    "max_overtaken_seconds": "How long a worker's oldest waiting request can be passed over while "
    "newer ones take the free KV blocks.",
    "max_model_start_seconds": "How long a request waits for an on-demand model's workers.",
    "max_image_bytes": "One image file.",
    "max_image_pixels": "One image's width times its height, as its header gives them.",
    "max_image_side": "One image's width or height.",
    "max_image_header_seconds": "CPU time to read one image's header.",
    "max_image_seconds": "CPU time to decode and resize one image.",
    "max_image_memory_bytes": "Memory to decode and resize one image. A worker decodes up to "
    "three at a time.",
    "max_images": "Images in a prompt.",
    "max_file_bytes": "One attached text file or PDF.",
    "max_pdfs": "The PDFs that are read in one conversation, from its end.",
    "max_pdf_pages": "Pages of one PDF.",
    "max_pdf_scans": "Pages of one PDF that are shown as pictures, having no text layer.",
    "max_pdf_seconds": "CPU time to read one PDF.",
    "max_pdf_memory_bytes": "Memory to read one PDF. A gateway reads up to three at a time.",
    "max_prompt_characters": "All the text of a prompt. Its tokens must also fit the context.",
    "max_messages": "Messages in a conversation.",
    "max_parts": "Text and image parts in a conversation.",
    "max_stop_strings": "Stop strings in a request.",
    "max_prediction_characters": "`prediction`.",
    "max_stop_characters": "One stop string.",
    "max_stop_token_ids": "Entries in `stop_token_ids`.",
    "max_logit_biases": "Entries in `logit_bias`.",
    "max_top_logprobs": "Alternatives reported for each token.",
    "max_prompt_logprobs": "Log probabilities of prompts in one response, alternatives included.",
    "max_constraint_characters": "A schema, a regex, or all the choices together.",
    "max_grammar_seconds": "CPU time to compile a schema or a regex.",
    "max_grammar_memory_bytes": "Memory to compile a schema or a regex.",
    "max_mask_seconds": "CPU time to find the tokens that a constraint allows next.",
    "max_schema_depth": "Nested JSON objects and arrays in a schema.",
    "max_number_digits": "Digits on each side of the point, in a number that a schema leaves "
    "unbounded.",
    "max_tools": "Tools that a request offers the model. Deferred ones count once found.",
    "max_tool_bytes": "The names, descriptions and schemas of all of a request's tools.",
    "max_tool_name_characters": "One tool's name.",
    "max_tool_grammar_seconds": "CPU time to compile all of a request's tools.",
    "max_arguments_depth": "Nested objects and arrays in the arguments of an earlier call.",
    "max_history_tool_calls": "Earlier calls in a conversation.",
    "max_salt_characters": "`cache_salt`.",
    "max_receipt_characters": "`receipt`.",
    "max_contexts": "The contexts that one decode worker keeps.",
    "max_earlier_calls": "Earlier calls that one `Prefill` repeats to build a context again.",
    "max_context_bytes": "One context's text, token ids and images.",
    "max_leased_bytes": "All the contexts on one decode worker.",
    "max_lease_seconds": "How long a context may ask to be kept unused.",
    "max_stored_bytes": "All the stored responses on one decode worker.",
    "max_stored_conversation_bytes": "One stored response with its conversation, as JSON.",
    "max_stored_seconds": "How long a stored response is kept unused.",
    "max_referenced_bytes": "The stored output that one request's `item_reference`s point to.",
    "max_http_answers": "`n` times the number of prompts in one HTTP request.",
    "max_http_answer_wait_seconds": "How long the later answers of such a request wait for a slot "
    "when the cluster is overloaded.",
    "max_http_json_values": "Values in an HTTP body, counted as its commas and opening brackets.",
    "max_http_json_keys": "Keys in an HTTP body, counted as its colons.",
    "max_template_seconds": "CPU time for one run of the chat template.",
    "max_detokenized_bytes": "The text that one request turns token ids into.",
    "max_template_kwargs_characters": "`chat_template_kwargs`, written as JSON.",
    "max_template_kwargs_depth": "Nested objects and arrays in `chat_template_kwargs`.",
}


def all_commands(group: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each command that can be run, under all the words that follow `kvrelay`."""
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from all_commands(command, f"{prefix}{name} ")
        else:
            yield prefix + name, command


def render() -> str:
    commands = dict(all_commands(typer.main.get_command(app)))
    users: dict[Row, list[str]] = defaultdict(list)
    for name, command in commands.items():
        for parameter in command.params:
            if not parameter.hidden:
                users[_row(parameter)].append(name)
    # Flags that the same commands take make one table.
    tables: dict[Row, list[Row]] = defaultdict(list)
    for row, names in users.items():
        tables[tuple(names)].append(row)

    blocks = [INTRODUCTION, "## Commands"]
    for name, command in commands.items():
        blocks += _command(name, command, tables)
    blocks.append("## Shared flags")
    for names, rows in tables.items():
        if len(names) > 1:
            blocks += [f"### {', '.join(names)}", _flag_table(rows)]
    blocks += ["## Other variables", _table(("Variable", "Meaning"), _quoted(VARIABLES.items()))]
    blocks += ["## Sampling options", SAMPLING, _sampling_table()]
    sizes = [(name, f"{value:,}", LIMITS[name]) for name, value in limits.by_name().items()]
    blocks += [
        "## Limits",
        "A request past one of these is refused. `GetModelInfo` reports them under the same names.",
        _table(("Limit", "Value", "Applies to"), _quoted(sizes)),
    ]
    return "\n\n".join(blocks) + "\n"


def _command(name: str, command: Any, tables: dict[Row, list[Row]]) -> Iterator[str]:
    arguments = [_name(each) for each in command.params if each.param_type_name == "argument"]
    description, _, examples = inspect.cleandoc(command.help).partition("\b\nExamples:\n")
    yield " ".join(["### kvrelay", name, *arguments])
    yield description.strip()
    if examples:
        yield "```sh\n" + inspect.cleandoc("\n" + examples) + "\n```"
    if (name,) in tables:
        yield _flag_table(tables[name,])
    shared = [
        f"[{', '.join(_first_words(rows))}](#{'-'.join(names).replace(' ', '-')})"
        for names, rows in tables.items()
        if name in names and len(names) > 1
    ]
    if shared:
        yield f"Shared with other commands: {'; '.join(shared)}."


def _sampling_table() -> str:
    rows = [
        (o.name, "" if o.default is None else f"`{o.default}`", o.allowed.words, o.meaning)
        for o in NUMBER_OPTIONS
    ]
    rows.append(("logit_bias", "", f"each {BIAS_RANGE.words}", "Added to logits, by token id."))
    return _table(("Option", "Default", "Allowed", "Meaning"), _quoted(rows))


def _first_words(rows: list[Row]) -> list[str]:
    names = [f"`{row[0].strip('`').split()[0].rstrip(',')}`" for row in rows]
    return names if len(names) <= 3 else [*names[:2], f"and {len(names) - 2} more"]


def _row(parameter: Any) -> Row:
    variable = f"`{parameter.envvar}`" if parameter.envvar else ""
    return f"`{_name(parameter)}`", parameter.help or "", _default(parameter), variable


def _name(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return parameter.name.upper() if parameter.required else f"[{parameter.name.upper()}]"
    names = ", ".join(parameter.opts + parameter.secondary_opts)
    synopsis, _ = parameter.get_help_record(typer.Context(TyperCommand("kvrelay")))
    choices = re.search(r"[\w-]+(\|[\w-]+)+", synopsis)
    value = choices[0] if choices else parameter.metavar or "VALUE"
    return names if parameter.is_flag else f"{names} {value}"


def _default(parameter: Any) -> str:
    default = parameter.default
    if parameter.required:
        return "required"
    if isinstance(parameter.show_default, str):
        return parameter.show_default
    if isinstance(default, bool):
        return "on" if default else "off"
    return "" if default is None else f"`{default.value if isinstance(default, Enum) else default}`"


def _quoted(rows: Iterable[Row]) -> list[Row]:
    return [(f"`{name}`", *rest) for name, *rest in rows]


def _flag_table(rows: list[Row]) -> str:
    return _table(("Argument or flag", "Meaning", "Default", "Variable"), rows)


def _table(headings: Row, rows: list[Row]) -> str:
    lines = [headings, ("---",) * len(headings), *rows]
    cells = ([" ".join(cell.split()).replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
