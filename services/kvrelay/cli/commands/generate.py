"""`kvrelay generate`: one question to a running gateway."""

from kvrelay.cli.options.client import ClientOptions, start_answer
from kvrelay.cli.options.generation import GenerationOptions, PromptArgument
from kvrelay.cli.options.groups import with_option_groups


@with_option_groups
def command(prompt: PromptArgument, options: GenerationOptions, connection: ClientOptions) -> None:
    """Ask a running server, and stream its answer.

    The model's reasoning goes to standard error.

    \b
    Examples:
      kvrelay generate "What is in this picture?" --image cat.jpg
      kvrelay generate "Once upon a time" --raw --max-tokens 64 --seed 7 --json
      kvrelay generate "Is the sky blue?" --choice yes --choice no
      kvrelay generate - --system "Summarize this." < notes.txt
    """
    request = options.request(prompt)
    with connection.connect() as client:
        from kvrelay.cli.terminal.printer import AnswerPrinter

        printer = AnswerPrinter(as_json=options.as_json, stats=options.stats)
        with printer, start_answer(client, request) as stream:
            for delta in stream:
                printer.delta(delta)
            printer.finish(stream.answer)
