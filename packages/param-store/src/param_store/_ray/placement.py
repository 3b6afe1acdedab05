"""Which node each shard starts on.

The directory may be shared by the nodes or be a separate one on each, and nothing says which. So
every node is asked what it sees, and a shard that has data starts only where that data is.
"""

import hashlib
import secrets
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from param_store._base.errors import DataLossError
from param_store._shard.manifest import MANIFEST

CLAIM = "ray-cluster"  # a file in a shard's directory, naming the last cluster to start on it


class Copy(NamedTuple):
    """A shard's directory as one node sees it. Nodes that share it see equal copies."""

    claim: str
    digest: str


class Node(NamedTuple):
    id: str
    host: str
    resources: Mapping[str, float]
    copies: Mapping[str, Copy]  # by the name of the shard's directory


def read_claim(folder: Path) -> str:
    return _read(folder / CLAIM).decode(errors="replace")


def survey(directory: Path) -> dict[str, Copy]:
    """The shards that this machine has in `directory`."""
    return {
        folder.name: Copy(
            read_claim(folder), hashlib.sha256(_read(folder / "latest" / MANIFEST)).hexdigest()
        )
        for folder in (started.parent for started in directory.glob("shard-*/started"))
    }


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""


def name_cluster(nodes: list[Node], directory: Path) -> str:
    """A new name, STORE-RUN. All clusters that have run on the same rows share its first part."""
    claims = (copy.claim for node in nodes for copy in node.copies.values())
    stores = {claim.rpartition("-")[0] for claim in claims if claim}
    if len(stores) > 1:
        raise ValueError(
            f"the shards in {directory} come from {len(stores)} different stores; "
            "remove the stale ones"
        )
    store = stores.pop() if stores else f"param-store-{secrets.token_hex(8)}"
    return f"{store}-{secrets.token_hex(8)}"


def place(
    shards: int, nodes: list[Node], resources: Mapping[str, float], directory: Path
) -> list[Node]:
    """Spreads the shards evenly over the nodes that have their data and room for them."""
    names = [f"shard-{shard}" for shard in range(shards)]
    holders = {name: [node for node in nodes if name in node.copies] for name in names}
    _require_whole(holders, nodes, directory)
    load: Counter[str] = Counter()
    placed = {}
    for name in sorted(names, key=lambda name: len(holders[name] or nodes)):  # least free first
        fitting = [
            node
            for node in holders[name] or nodes
            if all(
                node.resources.get(key, 0) + 1e-9 >= amount * (load[node.id] + 1)
                for key, amount in resources.items()
            )
        ]
        if not fitting:
            among = " that holds its data" if holders[name] else ""
            raise ValueError(
                f"resources asks for {dict(resources)} for each of {shards} shards, but no Ray "
                f"node{among} has that left for {name}"
            )
        # A node without CPUs, usually the head, is one that its owner wants no work on.
        placed[name] = min(fitting, key=lambda n: (not n.resources.get("CPU"), load[n.id]))
        load[placed[name].id] += 1
    return [placed[name] for name in names]


def _require_whole(holders: dict[str, list[Node]], nodes: list[Node], directory: Path) -> None:
    for name, found in holders.items():
        if len({node.copies[name] for node in found}) > 1:
            raise ValueError(
                f"the nodes {[node.host for node in found]} hold different copies of "
                f"{directory / name}; stop any cluster that uses it, or remove the stale ones"
            )
    # Shards are claimed only once all have started, so a start that failed leaves no such gap.
    claimed = sorted({name for node in nodes for name, copy in node.copies.items() if copy.claim})
    if claimed and (missing := [name for name, found in holders.items() if not found]):
        raise DataLossError(
            f"{directory} holds {claimed}, but no live node has {missing}. Bring back the node "
            "that has them, or give the earlier number of shards; or else start in a new "
            "directory and store.load() a checkpoint"
        )
