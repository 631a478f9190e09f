"""What the first release pickled and sent. The fixture is never made again."""

import pickle

import numpy as np
import pytest

import rbserver.wire.payloads as payloads
from helpers import OPEN_PORT, ROOT
from rbclient import Mix, NStep, ReplayBuffer, connect

T = np.arange(6, dtype="f4")
ROWS = {"goal": T, "got": T, "reward": T, "next_t": T, "done": T == 5}


@pytest.mark.parametrize("number", range(4))
def test_its_handles_connect_send_the_same_reading_and_draw_the_same_rows(serve, number):
    saved = pickle.loads((ROOT / "tests/fixtures/format-1/handles.pickle").read_bytes())
    reconnect, options, reading, row_ids = saved[number]
    address = serve(capacity=8, alpha=0.5, **OPEN_PORT).tcp_address
    connect(address, layout="time").extend(ROWS)
    rb = reconnect(address, "replay", options)
    assert rb.sample(4, return_info=True)[1]["row_id"].tolist() == row_ids
    plan = rb._handle.reader.cursor.plan
    plan.window = plan.window.for_revision(0)
    assert payloads.pack_reading(plan) == reading
    assert payloads.pack_reading(payloads.reading_of(reading, plan.schema)) == reading
    again = pickle.loads(pickle.dumps(rb))
    assert (repr(again.sampler), again._handle.options.window) == (repr(rb.sampler), options.window)


def test_n_step_returns_of_a_server_that_gives_no_steps_mix_with_others(serve, monkeypatch):
    header_of = payloads.header_of
    monkeypatch.setattr(payloads, "header_of", lambda given: header_of({**given, "revision": 0}))
    options = {"layout": "time", "window": NStep(2)}
    members = (
        connect(serve(capacity=8, **OPEN_PORT).tcp_address, **options),
        ReplayBuffer(8, **options),
    )
    for rb in members:
        rb.extend(ROWS)
    handles = *members, Mix(dict.fromkeys(members, 1))
    assert ["steps" in rb.sample(2, return_info=True)[1] for rb in handles] == [False, True, False]
