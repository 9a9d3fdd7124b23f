"""The tick machine, which needs neither a server nor a loop."""

import pytest

from aioflow import BackendError, OutcomeUnknownError
from aioflow._stored.client.machine import Exchange, TickMachine
from aioflow._stored.client.messages import Code, FollowUp, Verdict


@pytest.fixture
def machine():
    machine = TickMachine({})
    assert machine.send(32).items == []  # the greeting goes alone
    machine.answered([])
    return machine


def started(machine):
    exchange = Exchange({"op": "enqueue"}, writes=True)
    machine.start(exchange)
    return exchange


def test_a_tick_that_may_have_arrived_is_repeated_unchanged(machine):
    first = started(machine)
    tick, seq = machine.send(32), machine.seq
    second = started(machine)
    assert machine.send(32) is tick
    machine.refused()  # the second try, which says nothing of the first
    assert (machine.send(32), machine.seq) == (tick, seq)
    machine.answered([[first.request["id"], b"ok", False]])
    assert first.verdict == Verdict(Code.OK, False) and machine.send(32).items == [second]


def test_a_tick_that_was_only_refused_is_taken_back(machine):
    cancelled, kept = started(machine), started(machine)
    machine.send(32)
    seq = machine.seq
    machine.cancel(cancelled)
    machine.refused()
    assert cancelled.verdict.code is Code.WITHDRAWN
    assert cancelled not in machine.send(32).items and machine.seq == seq
    machine.refused()
    machine.give_up(BackendError())
    assert type(kept.verdict.value) is BackendError


def test_giving_up_leaves_only_sent_writes_in_doubt_and_cancels_them(machine):
    sent, unsent = started(machine), started(machine)
    machine.send(1)
    machine.give_up(BackendError())
    assert [type(each.verdict.value) for each in (sent, unsent)] == [
        OutcomeUnknownError,
        BackendError,
    ]
    machine.answered([])
    assert machine.send(32).items == [(FollowUp.CANCEL, sent.request["id"], False)]


def test_a_dropped_client_sends_what_it_had_not_under_a_new_id(machine):
    sent, unsent, client = started(machine), started(machine), machine.client
    machine.send(1)
    machine.was_dropped(BackendError())
    machine.send(32)
    machine.answered([])
    assert machine.send(32).items == [unsent] and client != machine.client == unsent.client
    assert type(sent.verdict.value) is OutcomeUnknownError
