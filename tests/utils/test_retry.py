import asyncio
import math
import random

import pytest

from stemloop.utils.retry import RetryPolicy, TransientError


def failing(*errors):
    """A function that raises each of these in turn, and then returns."""
    left = list(errors)

    def call():
        if left:
            raise left.pop(0)
        return "done"

    return call


def test_waits_double_up_to_the_limit_and_leave_the_global_generator_alone():
    waits, state = [], random.getstate()
    retry = RetryPolicy(math.inf, first_wait=1, max_wait=8).retrying(OSError, waits.append)
    assert retry(failing(*[OSError()] * 6)) == "done"
    for wait, longest in zip(waits, [1, 2, 4, 8, 8, 8], strict=True):
        assert longest / 2 <= wait <= longest
    assert random.getstate() == state


def test_the_last_error_is_raised_when_the_retries_run_out():
    retry = RetryPolicy(2, first_wait=0).retrying()
    with pytest.raises(TransientError, match="c"):
        retry(failing(*map(TransientError, "abcd")))


def test_other_errors_are_not_retried():
    with pytest.raises(KeyError):
        RetryPolicy(2, first_wait=0).retrying()(failing(KeyError()))


@pytest.mark.parametrize(("timeout", "too_long"), [(10, 11), (math.inf, 601)])
def test_retry_after_is_honoured_unless_it_is_too_long(timeout, too_long):
    waits = []
    retry = RetryPolicy(5, timeout=timeout).retrying(sleep=waits.append)
    with pytest.raises(TransientError, match="second"):
        retry(failing(TransientError("first", 7), TransientError("second", too_long)))
    assert waits == [7]


def test_an_async_loop_retries():
    async def run(call):
        async for attempt in RetryPolicy(1, first_wait=0).async_retrying():
            with attempt:
                return call()

    assert asyncio.run(run(failing(TransientError("a")))) == "done"
    with pytest.raises(TransientError, match="b"):
        asyncio.run(run(failing(*map(TransientError, "ab"))))
