"""`kvrelay verify`: checks saved answers against a model, in this process."""

from collections import Counter
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from kvrelay.cli.options.export import ExportFlags
from kvrelay.cli.options.flags import parse_size, with_option_groups
from kvrelay.cli.options.server import Backend, ChatTemplateFile
from kvrelay.cli.options.worker import KVType
from kvrelay.cli.start_up import compile_ahead, configure_numpy, lasting_imports
from kvrelay.core.adapters import MAX_ADAPTERS
from kvrelay.core.encoder_config import Task
from kvrelay.core.errors import InvalidRequestError
from kvrelay.engine.settings import EngineSettings

_SOME_DIFFER = 3  # 1 is any command's error, and 2 a wrong flag
_SOME_UNVERIFIABLE = 4


@with_option_groups
def command(
    file: Annotated[
        Path,
        Argument(metavar="FILE.jsonl", help='On each line, {"request": BODY, "response": BODY}.'),
    ],
    *,
    model: Annotated[
        str,
        Option(
            "--model",
            metavar="MODEL",
            help="The Hugging Face id, folder or bundle that is said to have answered.",
        ),
    ],
    adapter: Annotated[
        list[str] | None,
        Option(
            metavar="SOURCE",
            help="The folder or Hugging Face id of a LoRA adapter that ran beside the model. "
            "Repeat it for several. Each receipt says which one answered.",
        ),
    ] = None,
    chat_template: ChatTemplateFile = None,
    kv_dtype: KVType = None,
    backend: Backend = None,
    threads: Annotated[
        int | None, Option(min=1, help="Compute threads.", show_default="the usable cores")
    ] = None,
    kv_cache_size: Annotated[
        int | None,
        Option(
            help="Memory for the KV pool, which must hold the longest prompt and its answer.",
            parser=parse_size,
            metavar="SIZE",
            show_default="as for a worker",
        ),
    ] = None,
    as_json: Annotated[
        bool, Option("--json", help="Print each line's result as a JSON object.")
    ] = False,
    export: ExportFlags,
) -> None:
    """Check that a model gave exactly these saved answers. It needs no server.

    Give the flags that the server had for the export, the chat template and the KV type. The exit
    status is 0 if every line is verified, 3 if an answer differs, and 4 if none does but some line
    cannot be verified.

    A verified line shows that this model gives this answer to this request, with the seed and the
    settings in its receipt. It does not show who ran it or when, that the seed was not picked from
    many, or that the answer is true.

    \b
    Examples:
      kvrelay verify answers.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct
      kvrelay verify answers.jsonl --model ./bundle --adapter ./my-adapter --json
    """
    configure_numpy()
    # A server's own NAME=SOURCE is taken too.
    sources = [it if Path(it).exists() else it.split("=", 1)[-1] for it in adapter or ()]
    if len(sources) > MAX_ADAPTERS:
        raise InvalidRequestError(f"--adapter is given more than {MAX_ADAPTERS} times")
    with file.open("rb") as lines:
        from kvrelay.hub.bundle_cache import resolve_bundle
        from kvrelay.hub.served_adapters import resolve_adapter
        from kvrelay.prompt.chat.template import read_template

        template = read_template(chat_template) if chat_template else None
        bundle = resolve_bundle(model, backend, export.options(), for_adapters=bool(sources))
        bundle.config.task.require(Task.GENERATE)
        adapters = {it.digest: it for it in (resolve_adapter(s, s, bundle) for s in sources)}
        with lasting_imports():
            import asyncio

            compile_ahead(bundle.backend, bundle.kernels)
            from kvrelay.cli.verify.report import report_on
            from kvrelay.cli.verify.verifier import Outcome, open_verifier
            from kvrelay.engine.engine import Engine

        settings = EngineSettings(
            threads, kv_cache_size, kv_dtype=kv_dtype, adapters=tuple(adapters.values())
        )
        engine = Engine.load(bundle, settings)

        async def verify() -> Counter[Outcome]:
            async with open_verifier(engine, template) as verifier:
                return await report_on(lines, verifier, as_json=as_json)

        counts = asyncio.run(verify())
    if not counts:
        raise InvalidRequestError(f"{file} has no lines, so nothing was verified")
    if counts[Outcome.DIFFERS] or counts[Outcome.UNVERIFIABLE]:
        raise Exit(_SOME_DIFFER if counts[Outcome.DIFFERS] else _SOME_UNVERIFIABLE)
