"""Which changes a shard holds: enough to apply a retry once, and to notice a loss.

Changes are numbered from 1, and each run of a shard has a random name. A *mark* is the run and
number of the latest change. Replies carry the mark, and requests the highest that their client
has seen. A shard holds a mark if it holds that run's changes up to that number.
"""

from dataclasses import dataclass, field
from typing import Any

from param_store._protocol.requests import Stamp
from param_store._shard.lineage import Lineage

_MAX_REMEMBERED = 2**16  # clients, and runs


@dataclass
class History:
    number: int = 0
    runs: dict[str, int] = field(default_factory=dict)  # each one's last change, oldest run first
    clients: dict[str, int] = field(default_factory=dict)  # each one's last sequence number
    lineage: Lineage = field(default_factory=Lineage)

    def __post_init__(self) -> None:
        # Replaced whole, since a pull reads it while a change is recorded.
        self.mark: list[Any] = [next(reversed(self.runs), ""), self.number]

    def holds(self, run: str, number: int) -> bool:
        return self.runs.get(run, 0) >= number

    def has_applied(self, stamp: Stamp | None) -> bool:
        return stamp is not None and self.clients.get(stamp.client, 0) >= stamp.sequence

    def record(self, number: int, run: str, stamp: Stamp | None) -> None:
        """Makes that change the latest. Safe to repeat."""
        self.number = number
        if run == self.mark[0]:
            self.runs[run] = number  # in place, for `holds` on another thread
        else:
            _remember(self.runs, run, number)
        self.mark = [run, number]
        if stamp is not None:
            _remember(self.clients, stamp.client, stamp.sequence)

    def to_json(self) -> dict[str, Any]:
        runs, clients = list(self.runs.items()), list(self.clients.items())
        data = {"number": self.number, "runs": runs, "clients": clients}
        return data | ({"lineage": self.lineage.to_json()} if self.lineage.revision else {})

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "History":
        lineage = Lineage.from_json(data["lineage"]) if "lineage" in data else Lineage()
        return cls(data["number"], dict(data["runs"]), dict(data["clients"]), lineage)


def _remember(recent: dict[str, int], key: str, value: int) -> None:
    recent.pop(key, None)
    recent[key] = value
    if len(recent) > _MAX_REMEMBERED:
        del recent[next(iter(recent))]
