"""Streamlit controls that remember the user's choice when their options or the view change.

Streamlit renders labels as Markdown, so they never hold users' text. A list's options are safe.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import streamlit as st

from stemloop.ui.dashboard.templating import render

T = TypeVar("T")


def show(macro: str, *args: Any, **options: Any) -> None:
    st.html(render(macro, *args, **options))


def saved_choices() -> dict[str, Any]:
    """The user's choices by key. Streamlit forgets a control's value once it leaves the page."""
    choices: dict[str, Any] = st.session_state.setdefault("kept", {})
    return choices


def _bind(key: str, value: Any) -> dict[str, Any]:
    """The arguments that make a control show `value`, and save what the user picks."""
    st.session_state[key] = value
    return {"key": key, "on_change": lambda: saved_choices().update({key: st.session_state[key]})}


def remember(key: str, default: Any) -> dict[str, Any]:
    return _bind(key, saved_choices().get(key, default))


def choose(
    label: str, options: Mapping[T, str], key: str, default: T | None = None, arrows: bool = False
) -> T:
    """A select box of non-empty `options`. A later change of `default` does not move it."""
    values = list(options)
    candidates: list[Any] = [saved_choices().get(key), default, values[0]]
    value: T = next(each for each in candidates if each in options)
    if value == default:
        saved_choices().setdefault(key, value)
    with st.container(horizontal=True, vertical_alignment="bottom", gap="xxsmall", wrap=False):
        st.selectbox(label, values, format_func=options.__getitem__, **_bind(key, value))
        at = values.index(value)
        buttons = [(at - 1, "left", "previous"), (at + 1, "right", "next")] if arrows else []
        for to, direction, name in buttons:
            st.button(
                f":material/chevron_{direction}:",
                key=f"{name}-{key}",
                disabled=not 0 <= to < len(values),
                on_click=saved_choices().update,
                args=[{key: values[to % len(values)]}],
            )
    return value


def choose_many(
    label: str,
    options: Sequence[T],
    key: str,
    default: Sequence[T] = (),
    text: Callable[[T], str] = str,
    empty: str = "Any",
) -> list[T]:
    if default:
        saved_choices().setdefault(key, list(default))
    chosen = [value for value in saved_choices().get(key, ()) if value in options]
    st.multiselect(label, options, format_func=text, placeholder=empty, **_bind(key, chosen))
    return chosen


def switch(label: str, options: Sequence[str], key: str, named: bool = False) -> str:
    """A row of buttons. The options are rendered as Markdown, so they must not be users' text."""
    value: str = saved_choices()[key] if saved_choices().get(key) in options else options[0]
    saved_choices().setdefault(key, value)
    visibility: Any = "visible" if named else "collapsed"
    st.segmented_control(
        label, options, required=True, label_visibility=visibility, **_bind(key, value)
    )
    return value
