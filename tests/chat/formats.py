"""Each model family's chat template, over a byte tokenizer that has the family's added tokens."""

from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from support import byte_tokenizer

from stemloop.chat.template import ChatFormat

TRL = Path(find_spec("trl").origin).parent / "chat_templates"


class Family(NamedTuple):
    template: str  # the name of TRL's copy of the real template, or one of SKETCHES
    eos: str
    special: str = ""
    plain: str = ""  # added tokens that are not special


# TRL has no copy of these. Each sketch lays out a conversation as the real template does, but has
# its own words around the tools.
SKETCHES = {
    "glm4": (
        "[gMASK]<sop>{% for m in messages if m.role != 'tool' %}<|{{ m.role }}|>\n{{ m.content }}"
        "{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"
    ),
    "smollm3": (
        "{% set empty = '<think>\n\n</think>\n' if enable_thinking is false else '' %}"
        "{% for m in messages %}<|im_start|>{{ 'user' if m.role == 'tool' else m.role }}\n"
        "{{ empty if m.role == 'assistant' }}{{ m.content }}<|im_end|>\n{% endfor %}"
        "{{ '<|im_start|>assistant\n' + empty if add_generation_prompt }}"
    ),
    "granite4": (
        "{% macro role(name) %}<|start_of_role|>{{ name }}<|end_of_role|>{% endmacro %}"
        "{{ role('system') + tools | tojson + '<|end_of_text|>\n' if tools }}"
        "{% for m in messages %}{% if m.role == 'tool' %}"
        "{{ role('user') }}\n<tool_response>\n{{ m.content }}\n</tool_response>"
        "{% else %}{{ role(m.role) + m.content }}{% endif %}{% for call in m.tool_calls %}"
        "{{ '\n' if m.content or not loop.first }}<tool_call>\n{{ call.function | tojson }}\n"
        "</tool_call>{% endfor %}<|end_of_text|>\n{% endfor %}"
        "{{ role('assistant') if add_generation_prompt }}"
    ),
    "nemotron_nano_2": (
        "{{ '<SPECIAL_10>System\n' + tools | tojson + '\n' if tools }}{% for m in messages %}"
        "{% if m.role == 'assistant' %}<SPECIAL_11>Assistant\n"
        "{{ '<think>\n' + m.content if loop.last else m.content.split('</think>')[-1] | trim }}"
        "{% if m.tool_calls %}"
        "<TOOLCALL>{{ m.tool_calls | map(attribute='function') | list | tojson }}</TOOLCALL>"
        "{% endif %}{{ '\n' }}<SPECIAL_12>\n{% else %}<SPECIAL_11>User\n{{ m.content }}\n"
        "{% endif %}{% endfor %}{{ '<SPECIAL_11>Assistant\n<think>\n' if add_generation_prompt }}"
    ),
}

_TAGS = "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"
_QWEN = "<|im_end|>", "<|endoftext|>", _TAGS
_GEMMA = (
    "<eos>",
    '<|turn> <turn|> <|channel> <channel|> <|think|> <|"|> <|tool> <tool|> <|tool_call> '
    "<tool_call|> <|tool_response> <tool_response|>",
)
_HARMONY = "<|return|>", "<|start|> <|end|> <|message|> <|channel|> <|constrain|> <|call|>"
_GLM = "<|endoftext|>", "[gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|>"
_GLM_TAGS = f"{_TAGS} <arg_key> </arg_key> <arg_value> </arg_value>"
_MISTRAL = "</s>", "[INST] [/INST] [TOOL_CALLS] [ARGS] [TOOL_RESULTS] [THINK] [/THINK]"
_LFM = "<|im_end|>", "<|tool_call_start|> <|tool_call_end|>"
_OLMO = "<|endoftext|>", "", "<function_calls> </function_calls>"

FAMILIES = {
    "Qwen3-MoE": Family("qwen3", *_QWEN),
    "Qwen3-Next": Family("qwen3_instruct_2507", *_QWEN),
    "Qwen3.5": Family("qwen3_5_think", *_QWEN),
    "gpt-oss": Family("gptoss", *_HARMONY),
    "Gemma 4": Family("gemma4_v10", *_GEMMA),
    "GLM-4": Family("glm4", *_GLM),
    "GLM-4 MoE": Family("glm4moe", *_GLM, _GLM_TAGS),
    "Mistral": Family("mistral_medium_3_5", *_MISTRAL),  # the format of Ministral 3 and Small 4
    "LFM2": Family("lfm2_2_5_v4", *_LFM, "<think> </think>"),
    "SmolLM3": Family("smollm3", *_QWEN),
    "Phi": Family("phi4_mini", "<|endoftext|>", "<|system|> <|user|> <|assistant|> <|end|>"),
    "OLMo 3": Family("olmo3_instruct", *_OLMO),
    "Granite": Family("granite4", "<|end_of_text|>", "<|start_of_role|> <|end_of_role|>", _TAGS),
    "Nemotron-H": Family("nemotron_3_nano", *_QWEN),
}
# Other sizes and revisions, whose templates behave differently.
VARIANTS = {
    "Gemma 4 E2B": Family("gemma4_v5", *_GEMMA),
    "Gemma 4, earlier": Family("gemma4_v9", *_GEMMA),
    "GLM-4.7": Family("glm4_7", *_GLM, _GLM_TAGS),
    "LFM2 1.2B": Family("lfm2_v2", *_LFM),
    "LFM2.5, first": Family("lfm2_2_5", *_LFM, "<think> </think>"),
    "OLMo 3 Think": Family("olmo3_think", *_OLMO),
    "Nemotron Nano 2": Family("nemotron_nano_2", "<SPECIAL_12>", "<SPECIAL_10> <SPECIAL_11>"),
}
ALL = FAMILIES | VARIANTS
# Older families, whose formats test_template.py covers.
OLDER = {
    "Llama": Family("llama3_1", "<|eot_id|>", "<|start_header_id|> <|end_header_id|> <|eom_id|>"),
    "Qwen2.5, Qwen3": Family("qwen3", *_QWEN),
    "Gemma 1 to 3": Family("gemma3", "<eos>", "<start_of_turn> <end_of_turn>"),
}


def family_tokenizer(name):
    template, eos, special, plain = (ALL | OLDER)[name]
    text = SKETCHES.get(template) or (TRL / f"{template}.jinja").read_text()
    tokenizer = byte_tokenizer(text, [eos, *special.split()])
    tokenizer.add_tokens(plain.split())
    tokenizer.bos_token, tokenizer.eos_token = "<|im_start|>", eos
    return tokenizer


def family_chat(name, **template_args):
    return ChatFormat(family_tokenizer(name), template_args=template_args)
