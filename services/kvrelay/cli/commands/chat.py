"""`kvrelay chat`: a conversation with a running gateway, in the terminal."""

from kvrelay.cli.options.client import ClientOptions
from kvrelay.cli.options.generation import ConversationOptions
from kvrelay.cli.options.groups import with_option_groups


@with_option_groups
def command(options: ConversationOptions, connection: ClientOptions) -> None:
    """Talk with a running server.

    /image FILE attaches a picture to your next message, and /help lists the other commands.
    Ctrl-C stops an answer; Ctrl-D leaves.

    \b
    Examples:
      kvrelay chat
      kvrelay chat --system "Answer in one sentence." --temperature 0.3
    """
    with connection.connect() as client:
        from kvrelay.cli.terminal.chat_loop import ChatLoop

        ChatLoop(client, options).run()
