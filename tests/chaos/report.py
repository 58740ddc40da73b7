"""What a chaos run found, and whether that is good enough."""

from collections import Counter
from dataclasses import dataclass

from kvrelay.client import ClientError
from kvrelay.core.limits import MIB
from tests.chaos.workload import outcome

# Allocators keep some of what a burst of retries took. A leak of each request's KV is far more.
MEMORY_SLACK = 16 * MIB
MEMORY_SLACK_SHARE = 0.03


@dataclass(frozen=True)
class Report:
    """`calm` and `disturbed` hold an Answer or a ClientError for each request.

    `memory` maps a process's name to its resident bytes after each of the two runs.
    """

    requests: list
    calm: list
    disturbed: list
    faults: list
    blocks_in_use: int
    memory: dict

    @property
    def migrations(self):
        return sum(fault.moves.decode for fault in self.faults)

    @property
    def handoffs(self):
        """Leaves out prompts that lost their decode worker, whose handoff may not have begun."""
        return sum(fault.moves.prefill for fault in self.faults if fault.role == "prefill")

    def problems(self, *, migrations, handoffs):
        """Empty if the run passes, with at least this many migrations and interrupted handoffs."""
        found = list(self._wrong_answers())
        if self.migrations < migrations:
            found.append(f"{self.migrations} mid-answer migrations, and {migrations} are needed")
        if self.handoffs < handoffs:
            found.append(f"{self.handoffs} interrupted handoffs, and {handoffs} are needed")
        if self.blocks_in_use:
            found.append(f"{self.blocks_in_use} KV blocks are still in use")
        for name, (before, after) in self.memory.items():
            if after - before > max(MEMORY_SLACK, MEMORY_SLACK_SHARE * before):
                found.append(f"{name} grew by {(after - before) / MIB:.0f} MiB")
        return found

    def __str__(self):
        options = [request.options for request in self.requests]
        answers = [answer for answer in self.disturbed if not isinstance(answer, ClientError)]
        harms = Counter(f"{fault.role} {fault.harm}" for fault in self.faults)
        rows = {
            "requests": len(options),
            "  sampled": sum(each["temperature"] > 0 for each in options),
            "  with images": sum("images" in each for each in options),
            "  moved, by their own stats": sum(answer.stats.migrations > 0 for answer in answers),
            "  failed or changed": len(list(self._wrong_answers())),
            "faults": ", ".join(f"{count} {harm}" for harm, count in sorted(harms.items())),
            "mid-answer migrations": self.migrations,
            "interrupted handoffs": self.handoffs,
            "KV blocks in use": self.blocks_in_use,
        }
        for name, (before, after) in self.memory.items():
            rows[f"memory of {name}"] = f"{before / MIB:.0f} MiB, then {after / MIB:.0f} MiB"
        return "\n".join(f"{name:30}{value}" for name, value in rows.items())

    def _wrong_answers(self):
        for index, (calm, disturbed) in enumerate(zip(self.calm, self.disturbed, strict=True)):
            if isinstance(calm, ClientError):
                yield f"request {index} failed without any fault: {calm}"
            elif isinstance(disturbed, ClientError):
                yield f"request {index} failed: {disturbed}"
            elif outcome(calm) != outcome(disturbed):
                yield f"request {index} ({disturbed.request_id} in the logs) changed"
