import base64
import dataclasses
import json

import numpy as np
import pytest
import torch

import param_store as ps
from helpers import V1
from param_store._kernels import choice as kernels
from param_store._protocol import requests
from param_store._protocol.message import Message, find_field, varint
from param_store._protocol.requests import Change, Request
from param_store._shard.engine import Engine
from param_store._shard.handler import Handler
from param_store._shard.log import Scan

CALLS = map(json.loads, (V1 / "session" / "calls.jsonl").read_text().splitlines())
RECORDED = [base64.b64decode(call["request"]) for call in CALLS if call["method"].endswith("Call")]
IDS, ROWS = np.arange(3), np.ones((3, 2), np.float32)
PUSH = {"do": "push", "table": "t", "options": {}}
OPERATIONS = "describe pull change stage stage_rows stage_checkpoint commit prepare publish abort"


def test_each_operation_that_release_0_1_sent_is_read_and_written_back_the_same():
    read = [Request.from_message(Message.decode(data)) for data in RECORDED]
    assert [request.to_message().encode() for request in read] == RECORDED
    assert {request.to_message().header["op"] for request in read} == set(OPERATIONS.split())
    assert len({type(request.operation) for request in read}) == 10


def test_the_stored_log_has_each_action():
    log = Scan(V1 / "session" / "shard" / "log")
    records = [Request.from_message(record, Change).operation for record in log]
    kinds = {type(action).__name__ for record in records for action in record.actions}
    assert kinds == {"Define", "Create", "Assign", "Push", "Note"}


def fields_in(header):
    """Each (object, key) of a request's header, and of its actions or wanted tables."""
    for part in (header, *header.get("actions", ()), *header.get("tables", ())):
        yield from ((part, key) for key in list(part))


def test_each_field_is_required_and_has_a_type():
    checked = set()
    for message in map(Message.decode, RECORDED):
        for part, key in fields_in(message.header):
            if key == "seen":  # the handler's to check
                continue
            value = part.pop(key)
            if key not in ("unless", "client", "shard"):
                with pytest.raises(ValueError, match=key):
                    Request.from_message(message)
            part[key] = 0.5
            with pytest.raises(ValueError, match=key):
                Request.from_message(message)
            part[key] = value
            checked.add(key)
    assert len(checked) == 16


@pytest.mark.parametrize(
    ("header", "arrays", "text"),
    [
        ({"op": "drop"}, [], r"op must be one of \['describe', 'pull',.* got 'drop'"),
        ({"actions": [{"do": "drop"}]}, [], r"do must be one of \['define',.* got 'drop'"),
        ({"actions": [7]}, [], "field 'do' must be of type str"),
        ({"actions": [PUSH]}, [IDS], "fewer tensors"),
        ({"actions": [PUSH]}, [IDS, ROWS, IDS], "more tensors"),
        ({"actions": [{"do": "note", "values": {"a": "1"}}]}, [], "notes must be ints"),
        ({"actions": [], "client": "c" * 65, "sequence": 1}, [], "at most 64 characters"),
    ],
)
def test_a_malformed_request_is_refused(header, arrays, text):
    with pytest.raises(ValueError, match=text):
        Handler(Engine()).handle(Request.from_message(Message({"op": "change"} | header, arrays)))


def test_a_push_is_frozen_and_cannot_say_over_the_wire_that_it_was_checked():
    message = Request(Change([requests.CheckedPush({}, "t", IDS, ROWS)])).to_message()
    assert message.header == {"op": "change", "actions": [PUSH]}
    (push,) = Request.from_message(message).operation.actions
    assert type(push) is requests.Push
    with pytest.raises(dataclasses.FrozenInstanceError):
        push.table = "other"


def test_every_header_length_gets_the_fewest_spaces_that_align_the_tensors():
    for length in (*range(140), *range(16_320, 16_390)):  # across the lengths where a varint grows
        head = Message({"k": "x" * length}, [IDS]).pieces()[0]
        text = bytes(head[slice(*find_field(head, 0, b"\x0a"))])
        others = len(head) - len(text) - len(varint(len(text)))
        sizes = range(len(text.rstrip()), len(text) + 1)
        assert [n for n in sizes if (others + len(varint(n)) + n) % 8 == 0] == [len(text)]


def test_a_step_in_process_encodes_nothing_and_checks_its_gradients_once(local, monkeypatch):
    layer, checks, all_finite = ps.Embedding(local.table("t", 2)), [], kernels.all_finite
    monkeypatch.setattr(kernels, "all_finite", lambda rows: checks.append(rows) or all_finite(rows))
    for name in ("to_message", "from_message"):
        monkeypatch.delattr(Request, name)
    layer(torch.tensor([1, 2, 1])).sum().backward()
    ps.StoreOptimizer(layer).step()
    assert (len(checks), layer.table.step) == (1, 1)


def test_a_checkpoints_name_must_be_text(store):
    for call in (store.checkpoint, store.restore):
        with pytest.raises(ValueError, match=r"name.* must be"):
            call(7)
