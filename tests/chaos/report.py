"""What a chaos run found, and whether that is good enough."""

from collections import Counter
from dataclasses import dataclass

from kvrelay.client import ClientError
from kvrelay.core.limits import MIB
from tests.chaos.workload import outcome

# Allocators keep some of what a burst of retries took. A leak of each request's KV is far more.
MEMORY_SLACK = 16 * MIB
MEMORY_SLACK_SHARE = 0.03
EFFECTS = {
    "migrations": "mid-answer migrations",
    "handoffs": "interrupted handoffs",
    "resumes": "resumed streams",
    "disk_hits": "blocks read from disk",
    "bad_files": "damaged files met",
    "accepted": "drafted tokens accepted",
}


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
    leases: int
    memory: dict

    @property
    def effects(self):
        """What the run put to the test. Only a prefill worker's fault surely cuts a handoff."""
        effects = sum((fault.effects for fault in self.faults), Counter())
        moved = (fault.effects["prompts_moved"] for fault in self.faults if fault.role == "prefill")
        answers = (answer for answer in self.disturbed if not isinstance(answer, ClientError))
        effects["handoffs"] = sum(moved)
        effects["accepted"] = sum(answer.stats.accepted_tokens for answer in answers)
        return effects

    def problems(self, **goals):
        """Empty if the run passes, with at least this many of each of its effects."""
        found, effects = list(self._wrong_answers()), self.effects
        for name, least in goals.items():
            if effects[name] < least:
                found.append(f"{effects[name]} {EFFECTS[name]}, and {least} are needed")
        if self.blocks_in_use:
            found.append(f"{self.blocks_in_use} KV blocks are still in use")
        if self.leases:
            found.append(f"{self.leases} leases are left")
        for name, (before, after) in self.memory.items():
            if after - before > max(MEMORY_SLACK, MEMORY_SLACK_SHARE * before):
                found.append(f"{name} grew by {(after - before) / MIB:.0f} MiB")
        return found

    def __str__(self):
        options = [request.options for request in self.requests]
        kinds = Counter(request.kind for request in self.requests)
        harms = Counter(f"{fault.role} {fault.harm}" for fault in self.faults)
        rows = {
            "requests": len(options),
            "  sampled": sum(each["temperature"] > 0 for each in options),
            "  with images": sum("images" in each for each in options),
            "  by kind": ", ".join(f"{count} {kind}" for kind, count in sorted(kinds.items())),
            "  failed or changed": len(list(self._wrong_answers())),
            "faults": ", ".join(f"{count} {harm}" for harm, count in sorted(harms.items())),
            **{title: self.effects[name] for name, title in EFFECTS.items()},
            "KV blocks in use": self.blocks_in_use,
            "leases left": self.leases,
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
