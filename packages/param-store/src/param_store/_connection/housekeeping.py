"""Listing a table's ids, deleting some, changing its settings, and dropping it."""

import contextlib
from typing import Any

import numpy as np

from param_store._base.arrays import Array
from param_store._base.settings import Settings
from param_store._connection import descriptions
from param_store._connection.client import Client
from param_store._protocol import table_requests as requests


def ids(client: Client, name: str) -> Array:
    """The stored ids, in ascending order."""
    count = _described(client.describe(name), name)["rows"]
    replies = client.call(client.to_all(requests.Ids(name)), reply_bytes=8 * count)
    found = np.concatenate([reply.arrays[0] for reply in replies.values()])
    found.sort()
    return found


def contains(client: Client, settings: Settings, ids: Array) -> Array:
    routes = client.route(settings, ids)
    asked = {shard: requests.Contains(settings.name, ids[own]) for shard, own in routes.items()}
    found = np.empty(len(ids), np.bool_)
    for shard, reply in client.call(asked).items():
        found[routes[shard]] = reply.arrays[0]
    return found


def delete(client: Client, settings: Settings, ids: Array) -> None:
    parts = client.split(settings, ids)
    changes = {s: requests.Manage([requests.Delete(settings.name, own)]) for s, (own,) in parts}
    client.require_writable()
    with client.changing:
        client.loads += 1  # a pending prefetch may hold the rows
        client.change(changes)
        client.note_change(settings.name)


def configure(client: Client, name: str, options: dict[str, Any]) -> None:
    """The first shard takes the new settings, which settles a race, and the others copy it."""
    client.require_writable()
    with client.changing:
        try:
            while _propose(client, name, options):
                _copy_settings(client, name)
            _copy_settings(client, name)
        except BaseException as error:
            if not isinstance(error, Exception):  # Ctrl-C should not leave the shards at odds
                with contextlib.suppress(Exception):
                    _copy_settings(client, name, brief=True)
            raise
        finally:
            client.outdated.add(name)
        client.refresh(name)


def _propose(client: Client, name: str, options: dict[str, Any]) -> bool:
    """False if the first shard has these options already."""
    shards = client.describe(name)
    held = Settings.from_json(_described(shards, name)["settings"])
    if (wanted := held.with_options(options)) == held:
        return False
    versions = [version for _, version in descriptions.lineages(shards, name)]
    action = requests.Configure(name, wanted.to_json(), max(versions) + 1, versions[0])
    client.change({0: requests.Manage([action])}, slow=True)
    return True


def _copy_settings(client: Client, name: str, **options: Any) -> None:
    complete_configure(client, name, client.describe(name, **options), **options)


def complete_configure(
    client: Client, name: str, shards: list[descriptions.Description], **options: Any
) -> None:
    """Brings the shards that a `configure` has not reached up to the first."""
    (token, version), *_ = lineages = descriptions.lineages(shards, name)
    # A shard with another token is part of a load, which brings its own settings.
    behind = [s for s, (own, held) in enumerate(lineages) if own == token and held < version]
    if behind := [shard for shard in behind if name in shards[shard]["tables"]]:
        action = requests.Configure(
            name, shards[0]["tables"][name]["settings"], version, version - 1
        )
        client.change(dict.fromkeys(behind, requests.Manage([action])), slow=True, **options)


def drop(client: Client, name: str) -> None:
    """Also removes what an unfinished import or drop has left."""
    client.require_writable()
    with client.changing:
        shards = client.describe(name)
        if not any(name in s["tables"] or name in s.get("staged", ()) for s in shards):
            names = sorted(client.refresh()["tables"])
            raise KeyError(f"there is no table {name!r}; the store has {names}")
        client.loads += 1
        try:
            if len(shards) > 1:
                client.change(client.to_all(requests.Manage([requests.Mark(name, True)])))
            client.change(client.to_all(requests.Manage([requests.Remove(name)])))
        finally:
            client.outdated.add(name)
        client.forget(name)


def _described(shards: list[descriptions.Description], name: str) -> dict[str, Any]:
    table: dict[str, Any] | None = descriptions.merge(shards)["tables"].get(name)
    if table is None:
        raise KeyError(f"there is no table {name!r}")
    return table
