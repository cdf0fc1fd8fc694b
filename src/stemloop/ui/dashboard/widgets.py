"""Streamlit's controls, made to keep their choice while options grow and views change.

Labels are Markdown, so they are always our own words. A list's options are plain text.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import streamlit as st

from stemloop.ui.dashboard.templating import render

T = TypeVar("T")


def show(macro: str, *args: Any, **options: Any) -> None:
    st.html(render(macro, *args, **options))


def kept() -> dict[str, Any]:
    """Streamlit forgets a control as soon as it is not on the page."""
    choices: dict[str, Any] = st.session_state.setdefault("kept", {})
    return choices


def bound(key: str, value: Any) -> dict[str, Any]:
    """The arguments that make a control show `value`, and keep what the user picks."""
    st.session_state[key] = value
    return {"key": key, "on_change": lambda: kept().update({key: st.session_state[key]})}


def remembered(key: str, default: Any) -> dict[str, Any]:
    return bound(key, kept().get(key, default))


def choose(
    label: str, options: Mapping[T, str], key: str, default: T | None = None, arrows: bool = False
) -> T:
    """One of `options`, which must not be empty. The first default stays, though a newer comes."""
    values = list(options)
    wishes: list[Any] = [kept().get(key), default, values[0]]
    value: T = next(wish for wish in wishes if wish in options)
    if value == default:
        kept().setdefault(key, value)
    with st.container(horizontal=True, vertical_alignment="bottom", gap="xxsmall", wrap=False):
        st.selectbox(label, values, format_func=options.__getitem__, **bound(key, value))
        at = values.index(value)
        for to, way, name in ((at - 1, "left", "previous"), (at + 1, "right", "next"))[
            : 2 * arrows
        ]:
            st.button(
                f":material/chevron_{way}:",
                key=f"{name}-{key}",
                disabled=not 0 <= to < len(values),
                on_click=kept().update,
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
        kept().setdefault(key, list(default))
    chosen = [value for value in kept().get(key, ()) if value in options]
    st.multiselect(label, options, format_func=text, placeholder=empty, **bound(key, chosen))
    return chosen


def switch(label: str, options: Sequence[str], key: str, named: bool = False) -> str:
    """Between options that are our own words."""
    value: str = kept()[key] if kept().get(key) in options else options[0]
    kept().setdefault(key, value)
    visibility: Any = "visible" if named else "collapsed"
    st.segmented_control(
        label, options, required=True, label_visibility=visibility, **bound(key, value)
    )
    return value
