"""Jinja snippets that add what a model's chat template lacks.

They become part of the tokenizer's template, so they work wherever the saved model is loaded.
"""

import json
from typing import Any

# For a base model that has no template at all.
PLAIN = r"""{{- bos_token or '' }}
{%- for message in messages %}
{{- message.role | capitalize + ':\n' + message.content }}
{{- (eos_token if message.role == 'assistant' else '') + '\n\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{- 'Assistant:\n' }}{%- endif %}"""

TOOLS_MARK = "stemloop: built-in tool format"  # in any template that has `TOOLS`
# Tools go into the system prompt, calls into the assistant's text, results into a user turn.
TOOLS = r"""{#- stemloop: built-in tool format, version 1 #}
{%- set stemloop = namespace(out=[], text='', rest=messages) %}
{%- if tools %}
{%- if messages[0].role == 'system' %}
{%- set stemloop.text = messages[0].content + '\n\n' %}
{%- set stemloop.rest = messages[1:] %}
{%- endif %}
{%- set stemloop.text = stemloop.text + 'You can call these tools:\n' %}
{%- for tool in tools %}
{%- set stemloop.text = stemloop.text + (tool.function or tool) | tojson + '\n' %}
{%- endfor %}
{%- set stemloop.out = [{'role': 'system', 'content': stemloop.text + 'To call one, reply with '
    + '<tool_call>{"name": ..., "arguments": {...}}</tool_call>'}] %}
{%- endif %}
{%- for message in stemloop.rest %}
{%- if message.role == 'tool' %}
{%- set stemloop.text = '<tool_response>' + message.content + '</tool_response>' %}
{%- if not loop.first and loop.previtem.role == 'tool' %}
{%- set stemloop.text = stemloop.out[-1].content + '\n' + stemloop.text %}
{%- set stemloop.out = stemloop.out[:-1] %}
{%- endif %}
{%- set stemloop.out = stemloop.out + [{'role': 'user', 'content': stemloop.text}] %}
{%- elif message.tool_calls %}
{%- set stemloop.text = message.content or '' %}
{%- for entry in message.tool_calls %}
{%- set call = entry.function or entry %}
{%- set stemloop.text = stemloop.text + ('\n' if stemloop.text else '')
    + '<tool_call>{"name": ' + call.name | tojson + ', "arguments": '
    + (call.arguments if call.arguments is string else call.arguments | tojson)
    + '}</tool_call>' %}
{%- endfor %}
{%- set stemloop.out = stemloop.out + [{'role': 'assistant', 'content': stemloop.text}] %}
{%- else %}
{%- set stemloop.out = stemloop.out + [message] %}
{%- endif %}
{%- endfor %}
{%- set messages = stemloop.out %}
{%- set tools = none -%}
"""

# For a template that refuses or drops a system message.
SYSTEM = r"""{#- stemloop: the system prompt opens the first user turn #}
{%- if messages | length > 1 and messages[0].role == 'system' %}
{%- set messages = [{'role': messages[1].role,
    'content': messages[0].content + '\n\n' + messages[1].content}] + messages[2:] %}
{%- endif -%}
"""


def with_reply_end(template: str, header: str, old: str, new: str) -> str:
    """Wrap a template so that replies, which start with `header`, end with `new`, not `old`."""
    body = template.removesuffix("\n")  # as Jinja does at the end of a template
    return (
        "{#- stemloop: replies end with a token that the base model knows #}\n"
        f"{{%- set stemloop_text %}}{body}{{% endset %}}\n"
        f"{{%- for part in stemloop_text.split({header!r}) %}}\n"
        f"{{{{- part if loop.first else {header!r} + part.replace({old!r}, {new!r}, 1) }}}}\n"
        "{%- endfor %}"
    )


def with_defaults(template: str, variables: dict[str, Any]) -> str:
    """Add default values for a template's variables."""
    for name, value in variables.items():
        text = repr(json.loads(json.dumps(value, default=str)))  # Jinja has None, but no null
        line = f"{{%- set {name} = {name} if {name} is defined else {text} -%}}\n"
        if name.isidentifier():
            template = line + template.replace(line, "")
    return template
