"""Reading users' data files, and turning each row into a conversation. Every command uses this.

    file --readers.py--> Row --rows.py--> ParsedChat --traces.py--> Trace

To support a new kind of log:
- a new layout of rows: add it to `ROW_FORMATS` in row_formats.py;
- another name for a known column: add it to a list in fields.py;
- a provider's response body: add a case to `_parse_choices` in providers.py;
- a tracing tool's spans: see `stemloop.data.ingest.spans`.
"""
