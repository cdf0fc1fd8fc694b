"""Rendering a static page. The templates escape all text, and a page loads and runs nothing."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from stemloop.records import Json, split_reasoning
from stemloop.runs.rollouts import format_tool_calls
from stemloop.utils.secrets import scrub

TEXT_CHARS = 6000


def render_page(template: str, **values: Any) -> str:
    jinja = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_hide,
        trim_blocks=True,
    )
    jinja.filters["cut"] = cut
    return jinja.get_template(template).render(values)


def _hide(value: Any) -> Any:
    """Jinja calls this on every value before escaping it."""
    return scrub(value) if type(value) is str else value  # a macro's Markup is already clean


def cut(text: str) -> str:
    more = len(text := scrub(text)) - TEXT_CHARS
    return f"{text[:TEXT_CHARS]}\n[and {more:,} more characters]" if more > 0 else text


def message_parts(message: Json) -> Json:
    """A message in OpenAI's form, as message.html shows it."""
    reasoning, text = "", str(message.get("content") or "")
    if message["role"] == "assistant":
        reasoning, text = split_reasoning(text)
    return {
        "role": message["role"],
        "reasoning": message.get("reasoning_content") or reasoning,
        "text": text.strip(),
        "calls": format_tool_calls(message),
    }
