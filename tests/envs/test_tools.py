import datetime
import enum
import functools
from typing import Annotated, Literal

import pydantic
import pytest

import stemloop as sl
from stemloop.envs.tools import format_tool_result, make_tool


class Size(enum.Enum):
    SMALL = "s"
    LARGE = "l"


class Item(pydantic.BaseModel):
    title: str
    size: Size


def order(
    items: list[Item],
    day: datetime.date,
    task: sl.Task,
    schema: Literal["a", "b"] = "a",
    count: Annotated[int, pydantic.Field(ge=1, description="How many.")] = 1,
):
    """Place an order.

    Args:
        items: What to send,
            all at once.
    """
    return items, day, task, schema, count


GOOD = {"items": [{"title": "hat", "size": "s"}], "day": "2026-01-02"}


def test_a_schema_comes_from_the_types_and_the_docstring():
    schema = make_tool(order).schema["function"]
    fields = schema["parameters"]["properties"]
    assert (schema["name"], schema["description"]) == ("order", "Place an order.")
    assert list(fields) == ["items", "day", "schema", "count"]
    assert schema["parameters"]["required"] == ["items", "day"]
    assert fields["items"]["description"] == "What to send, all at once."
    assert fields["items"]["items"]["properties"] == {
        "title": {"type": "string"},
        "size": {"enum": ["s", "l"], "type": "string"},
    }
    assert (fields["count"]["minimum"], fields["count"]["description"]) == (1, "How many.")


def test_a_tool_gets_the_types_that_it_asks_for():
    item, day = Item(title="hat", size=Size.SMALL), datetime.date(2026, 1, 2)
    assert make_tool(order).bind(GOOD, "the task", None)() == ([item], day, "the task", "a", 1)


@pytest.mark.parametrize(
    "change", [{"count": "2"}, {"count": 0}, {"count": True}, {"task": 1}, {"day": "soon"}], ids=str
)
def test_wrong_arguments_are_named(change):
    with pytest.raises(ValueError, match=f"wrong arguments for order. {next(iter(change))}: "):
        make_tool(order).bind(GOOD | change, None, None)


def test_what_a_partial_fixes_is_hidden_from_the_model():
    def search(text: str, api_key: str):
        """Search."""
        return text + api_key

    tool = make_tool(functools.partial(search, api_key="!"))
    assert "api_key" not in str(tool.schema) and tool.bind({"text": "a"}, None, None)() == "a!"


def undocumented(a: int): ...


def untyped(a):
    """Do."""


def starred(*a: int):
    """Do."""


def method(self):
    """Do."""


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        ([undocumented], "needs a docstring"),
        ([untyped], "'a' has no type"),
        ([starred], "can't be passed by name"),
        ([lambda: 1], "a function with a name"),
        ([order, order], "two tools are named 'order'"),
        ([method], "pass its class"),
        (order, "must be a list"),
    ],
)
def test_a_function_that_cannot_be_a_tool_is_refused(tools, message):
    with pytest.raises(sl.InputError, match=message):
        sl.Env(tools=tools)


def test_results_are_text_or_compact_json():
    assert format_tool_result("as it is") == "as it is"
    assert format_tool_result({"é": [Size.SMALL, None, float("nan")]}) == '{"é":["s",null,null]}'
    with pytest.raises(TypeError, match="neither text nor JSON"):
        format_tool_result(object())
