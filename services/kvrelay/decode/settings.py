"""Where a decode worker gets its prompts computed. Light to import, for the command line."""

from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network

Network = IPv4Network | IPv6Network


@dataclass(frozen=True)
class HandoffSettings:
    """After a cache hit, up to `local_prefill_tokens` of text are computed here; 0 is never.

    An agent's next turn can be longer, if a prefill worker lacks its earlier turns.
    """

    allow_prefill: tuple[Network, ...] = (IPv4Network("127.0.0.0/8"), IPv6Network("::1/128"))
    # A hit ends at a block, so this is the rest of that block and a short turn.
    local_prefill_tokens: int = 96
