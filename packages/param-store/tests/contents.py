"""Everything that a store or a checkpoint holds, in a form that compares bit for bit."""

import json
import random

import torch

import param_store as ps
from param_store import optim


def of_dumps(dumps):
    """Each table's settings, step and records, whatever the shard count and the order."""
    tables, records = {}, {}
    for description, *chunks in dumps:
        for name, table in description.header["tables"].items():
            tables[name] = json.dumps(table["settings"], sort_keys=True), table["step"]
        for chunk in chunks:
            for key, *fields in zip(*chunk.arrays, strict=True):
                place = chunk.header["table"], chunk.header["waiting"], int(key)
                assert place not in records
                records[place] = b"".join(field.tobytes() for field in fields)
    return tables, records


def of(store):
    return of_dumps([list(store._client.dump(shard)) for shard in store._client.shards])


def saved(path):
    with ps.connect() as store:
        store.load(path)
        return of(store)


def manifest(path):
    return json.loads((path / "param-store.json").read_text())


def churn(store, seed, count=12, *, manage=True):
    """Seeded changes of every kind, to the tables "a", "b" and "c" and to a dense parameter."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    options = {
        "a": {"optimizer": optim.Adam(0.1)},
        "b": {"admit_after": 2, "max_idle_steps": 6, "dtype": torch.bfloat16},
        "c": {"max_rows": 3000, "dtype": torch.float64},
    }
    kinds = ["push"] * 4 + ["pull", "assign", "dense"]
    if manage:
        kinds += ["delete", "delete", "configure", "drop", "restore"]
    for _ in range(count):
        name, kind = rng.choice("abc"), rng.choice(kinds)
        table = store.table(name, 3, **({} if name in store.stats() else options[name]))
        ids = torch.randint(-40, 40, (rng.randint(1, 25),), generator=generator)
        values = torch.randn(len(ids), 3, generator=generator)
        if kind in ("push", "assign"):
            getattr(table, kind)(ids, values)
        elif kind in ("pull", "delete"):
            getattr(table, kind)(ids)
        elif kind == "dense":
            store.dense("w", torch.ones(2, 3)).push(values[:1].repeat(2, 1))
        elif kind == "configure":
            optimizer = rng.choice([optim.Adam(0.1), optim.Adagrad(0.1)])
            table.configure(optimizer=optimizer, admit_after=rng.randint(1, 2))
        elif kind == "drop":
            store.drop(name)
        else:
            layer = ps.Embedding(table, persistent=True)
            state = layer.state_dict()
            table.push(ids, values)
            layer.load_state_dict(state)
