import json
import math

import numpy as np
import pytest

from stemloop.chat.json_text import dumps, is_deeper, loads


@pytest.mark.parametrize("number", [2**63, 2**64, -(2**63) - 1, 9400111899223197428490, 10**400])
def test_long_integers_stay_exact(number):
    assert dumps({"n": number}) == b'{"n":%d}' % number
    for text in (f"[{number}]", f"[{number}, NaN]"):
        assert repr(loads(text)[0]) == str(number)


def test_numbers_that_json_lacks_are_null_but_text_is_kept():
    text = r'[NaN, -Infinity, Infinity, 1e999, 0.5, "NaN \" NaN \\", NaN]'
    assert loads(text) == [None, None, None, None, 0.5, 'NaN " NaN \\', None]
    assert dumps([math.nan, np.float64(0.5)]) == b"[null,0.5]"


def test_only_lone_surrogates_are_replaced():
    texts = ["\ud83d", "a\ude00", "\ud83d😀", "😀\ude00", r"\ud83d", "\\\ud83d"]
    expected = ["\ufffd", "a\ufffd", "\ufffd😀", "😀\ufffd", r"\ud83d", "\\\ufffd"]
    assert loads(json.dumps(texts)) == expected
    assert json.loads(dumps({"texts": texts})) == {"texts": expected}


@pytest.mark.parametrize("text", ["", "{", "[1] 2", "nan", b'"\xe9"', "[" * 10**5], ids=range(6))
def test_every_fault_is_a_value_error(text):
    with pytest.raises(ValueError, match=r"JSON|truncated|UTF-8|too deep"):
        loads(text)


def test_keys_keep_their_order_unless_sorted():
    value = {"b": {"é": 1, "a": 2}, "a": None}
    assert dumps(value).decode() == '{"b":{"é":1,"a":2},"a":null}'
    assert dumps(value, sort_keys=True).decode() == '{"a":null,"b":{"a":2,"é":1}}'


@pytest.mark.parametrize("inner", ["{}", "[]", '{"a": "[[["}', "[1]"])
def test_depth_counts_lists_and_objects(inner):
    value = loads('{"x": 1, "a": [' * 2 + inner + "]}" * 2)
    assert is_deeper(value, 4) and not is_deeper(value, 5)
