import pytest

import stemloop as sl
from stemloop.launchers.polling import polls, wait_until


def test_polls_begin_at_once_and_back_off(monkeypatch):
    waits = []
    monkeypatch.setattr("time.sleep", waits.append)
    for _ in polls(max_wait=5):
        if len(waits) == 20:
            break
    assert waits[0] <= 0.1 and 2.5 <= waits[-1] <= 5


def test_a_wait_that_runs_out_says_why():
    wait_until(lambda: True, 0)
    with pytest.raises(sl.StemloopError, match="too late"):
        wait_until(lambda: False, 0, "too late")
