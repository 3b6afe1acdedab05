"""The step that a table was at when a state without its rows was taken, and the check at load."""

import math
import time
import weakref
from typing import Any

from param_store._base.errors import warn
from param_store._connection.client import Client
from param_store._protocol import requests
from param_store._torch.handles import Table

KEY = "table_step_v1"

# A store that did not answer is left alone for a while, or each of a model's tables would wait.
_REST_S = 5.0
_silent_at: "weakref.WeakKeyDictionary[Client, float]" = weakref.WeakKeyDictionary()


def mark(table: Table) -> dict[str, int]:
    """What to put beside a state. Empty if the store is closed, out of reach or lacks the table."""
    step = step_of(table)
    return {} if step is None else {KEY: step}


def check(table: Table, found: Any) -> None:
    """Warns if the dict `found` holds a mark of another step than the table's."""
    then = found.get(KEY) if isinstance(found, dict) else None
    if then is None or (now := step_of(table)) in (None, then):
        return
    warn(
        f"the loaded state was taken when table {table.name!r} was at step {then}, and holds none "
        f"of its rows; the table is at step {now}. Call store.load() with the matching "
        "store.save() first, or make the layer with persistent=True to put its rows in state_dict()"
    )


def step_of(table: Table) -> int | None:
    """The rest of a model can be saved and loaded, and soon, whatever has become of its store."""
    client, name = table._client, table.name
    if time.monotonic() < _silent_at.get(client, -math.inf) + _REST_S:
        return None
    try:
        replies = client.call(client.to_all(requests.Describe(name)), watch=False, brief=True)
    except ConnectionError:
        _silent_at[client] = time.monotonic()
        return None
    except (ValueError, OSError, RuntimeError):  # closed, forked, or called by a signal handler
        return None
    shards = [reply.header["tables"] for reply in replies.values()]
    return max((int(tables[name]["step"]) for tables in shards if name in tables), default=None)
