"""Rebuilding conversations from the spans of tracing tools.

    record --span_formats.py--> Span --conversations.py--> ParsedChat

To add a tracing tool, write a function from its record to `Span`s and list it in `SPAN_FORMATS`.
Give the spans attributes that content.py knows, such as `gen_ai.input.messages`. For a new
attribute convention within OpenTelemetry, add its keys to content.py and attributes.py.
"""
