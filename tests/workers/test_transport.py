import math

import numpy as np
import pytest

from stemloop.errors import InputError
from stemloop.records import Datum, ForwardBackwardOutput
from stemloop.workers.messages import ForwardBackward, OptimStep
from stemloop.workers.transport import decode_reply, encode_request
from stemloop.workers.validation import validate
from stemloop.workers.worker import Worker


class Echo(Worker):
    def forward_backward(self, request: ForwardBackward):
        (datum,) = request.data
        return ForwardBackwardOutput(datum.advantage, [datum.weights], sum(datum.tokens), 0)

    def optim_step(self, request: OptimStep):
        raise InputError(f"lr is {request.lr}")


def ask(request, reply):
    return decode_reply(Echo().handle_bytes(encode_request(request)), reply)


def test_our_own_messages_carry_what_a_user_may_not_send():
    request = ForwardBackward([Datum(range(4), np.array([0, 0.1, 1e-300, 1]), math.nan)])
    output = ask(request, ForwardBackwardOutput)
    assert math.isnan(output.loss) and output.flat_tokens == 6
    assert output.logprobs == [[0, 0.1, 1e-300, 1]]
    with pytest.raises(InputError, match=r"data\.0\.advantage.*finite"):
        validate(request)


def test_a_workers_error_is_raised_in_the_driver_with_its_type():
    with pytest.raises(InputError, match=r"^lr is 0\.5$"):
        ask(OptimStep(0.5), float)
