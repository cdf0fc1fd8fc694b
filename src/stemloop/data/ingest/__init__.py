"""`stemloop ingest`: from logs and traces to one row for each conversation. Start at ingest.py.

To add a log format, see `stemloop.formats` for rows and `stemloop.data.ingest.spans` for spans.
"""
