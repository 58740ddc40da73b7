"""`kvrelay run`: the same job as a cluster does, in one process."""

from typing import Annotated

import typer

from kvrelay.cli.export_flags import ExportFlags
from kvrelay.cli.generation_options import GenerationOptions, PromptArgument
from kvrelay.cli.option_groups import with_option_groups
from kvrelay.cli.server_options import Backend


@with_option_groups
def command(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A Hugging Face id, a local folder or a bundle.")
    ],
    prompt: PromptArgument,
    options: GenerationOptions,
    export: ExportFlags,
    backend: Backend = None,
    threads: Annotated[
        int | None, typer.Option(min=1, help="Compute threads.", show_default="the usable cores")
    ] = None,
) -> None:
    """Answer one prompt in this process, with no server.

    \b
    Examples:
      kvrelay run HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"
      kvrelay run HuggingFaceTB/SmolVLM-256M-Instruct "What is this?" --image cat.jpg
    """
    request = options.request(prompt)

    from kvrelay.cli.bundles import resolve_bundle
    from kvrelay.prompt.prompter import Prompter

    bundle = resolve_bundle(model, backend, export.options())
    prompter = Prompter.from_bundle(bundle)
    job = prompter.resolve(request)

    from kvrelay.cli.local_answer import print_answer
    from kvrelay.runner.engine import Engine
    from kvrelay.runner.settings import EngineSettings

    engine = Engine.load(bundle, EngineSettings(threads=threads))
    print_answer(engine.generate(job), job, prompter, request, options)
