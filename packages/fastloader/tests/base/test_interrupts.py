"""Ctrl-C at every point of a wait for another thread."""

import sys
import threading
from itertools import count

import pytest
import torch

from fastloader._base import turns
from fastloader._batches.staging import Stager


def is_interrupted(call, at):
    """Raises KeyboardInterrupt where a signal can: on entering a call, or after a native one."""
    events = count()

    def profile(frame, event, _):
        if event in ("call", "c_return") and next(events) == at:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def ends_on_another_thread(call):
    thread = threading.Thread(target=call, daemon=True)
    thread.start()
    thread.join(20)
    return not thread.is_alive()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_waiting_for_a_turn(monkeypatch):
    monkeypatch.setattr(turns, "_LIMIT_S", 0.003)
    monkeypatch.setattr(turns, "_halt_of", lambda _: None)
    for at in range(150):
        other, mine = [], turns.Turn(stream=False)
        assert ends_on_another_thread(
            lambda other=other: other.append(turns.Turn(stream=False)) or other[0].take()
        )
        interrupted = is_interrupted(mine.take, at)
        assert interrupted or at > 20
        mine.leave()
        assert ends_on_another_thread(other[0].leave)
    assert not turns._board.turns


def test_waiting_for_a_batch_to_be_moved():
    stager, batch = Stager(False, torch.device("meta")), [torch.ones(2)]

    def move():
        stager.prefetch(batch)
        assert stager.ready(batch)[0].is_meta

    move()
    at = 0
    while is_interrupted(move, at):
        at += 1
        assert ends_on_another_thread(move)
    assert at > 5
    stager.close()
