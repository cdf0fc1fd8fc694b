"""Reading LangSmith's runs and feedback as spans.

A run may be whole, or in two pieces as the SDK sends it: a post of inputs and a patch of outputs.
"""

from collections.abc import Iterator
from typing import Any

from stemloop.chat.message_formats import first_value
from stemloop.data.ingest.spans.exports import parse_object
from stemloop.data.ingest.spans.span import Span
from stemloop.errors import Unreadable
from stemloop.formats.feedback import evaluation_event
from stemloop.formats.fields import CHAT_FIELDS
from stemloop.formats.times import parse_time
from stemloop.records import Json

BATCHES = ("post", "patch", "runs")
UUID_CHARS = 36
LOG_FIELDS = {*CHAT_FIELDS, "prompt", "request"}  # these mark a plain log that also names its run


def is_record(row: Json) -> bool:
    """Whether it is a run, a batch of runs, or feedback."""
    if not LOG_FIELDS.isdisjoint(row):
        return False
    return _is_run(row) or _is_feedback(row) or bool(_batched_runs(row))


def record_spans(row: Json) -> Iterator[Span]:
    if _is_run(row):
        yield from _run_spans(row)
    elif _is_feedback(row):
        yield _feedback_span(row)
    else:
        yield from (span for run in _batched_runs(row) for span in _run_spans(run))


def _is_run(row: Json) -> bool:
    named = "run_type" in row or row.get("operation") in ("post", "patch")
    is_shaped = not row.keys().isdisjoint(("inputs", "outputs", "trace_id", "parent_run_id"))
    return "dotted_order" in row or (named and is_shaped and bool(first_value(row, "id", "run_id")))


def _is_feedback(row: Json) -> bool:
    has_value = not row.keys().isdisjoint(("score", "value", "comment", "correction"))
    return has_value and "run_id" in row and "key" in row


def _batched_runs(row: Json) -> list[Json]:
    """The runs in a batch that the SDK sent, or in a page from the API."""
    runs = [run for key in BATCHES if isinstance(row.get(key), list) for run in row[key]]
    return runs if any(isinstance(run, dict) and _is_run(run) for run in runs) else []


def _run_spans(run: Json, within: str | None = None) -> Iterator[Span]:
    """The run and the runs nested in it. `within` is the trace of the run that holds it."""
    # A dotted order lists a start and an id for each run from the root down to this one.
    path = [step[-UUID_CHARS:] for step in str(run.get("dotted_order") or "").split(".")]
    run_id, parent = first_value(run, "id", "run_id") or path[-1], run.get("parent_run_id") or None
    trace = run.get("trace_id") or path[0] or within or parent or run_id
    extra, inputs = parse_object(run.get("extra")), parse_object(run.get("inputs"))
    metadata = parse_object(extra.get("metadata") or run.get("metadata"))
    kind = run.get("run_type")
    if kind == "chain" and not parent and inputs.keys() == {"input"}:
        kind = "agent"
    attributes = {
        "langsmith.span.kind": kind,
        "span.name": run.get("name"),
        "input.value": inputs or None,
        "output.value": _return_value(parse_object(run.get("outputs"))),
        "llm.invocation_parameters": extra.get("invocation_params"),
        "gen_ai.request.model": metadata.get("ls_model_name"),
        "gen_ai.usage.input_tokens": run.get("prompt_tokens") or None,
        "gen_ai.usage.output_tokens": run.get("completion_tokens") or None,
        # The run's own session_id is its project.
        "session.id": first_value(metadata, "thread_id", "session_id", "conversation_id"),
        "user.id": metadata.get("user_id"),
    }
    stats = parse_object(run.get("feedback_stats"))
    yield Span(
        trace,
        run_id,
        parent,
        parse_time(run.get("start_time")),
        {key: value for key, value in attributes.items() if value is not None},
        [evaluation_event(key, s["avg"]) for key, s in stats.items() if s.get("avg") is not None],
        run.get("error") or None,
        format="langsmith",
        end=parse_time(run.get("end_time")),
    )
    for child in run.get("child_runs") or ():
        yield from _run_spans({"parent_run_id": run_id} | child, trace)


def _return_value(outputs: Json) -> Any:
    """The SDK wraps whatever a function returns, unless it is a dict."""
    is_wrapped = outputs.keys() in ({"output"}, {"input", "output"})
    return outputs["output"] if is_wrapped else outputs or None


def _feedback_span(raw: Json) -> Span:
    if not (run := raw["run_id"]):
        raise Unreadable("unpaired", "it scores a thread or an experiment, not a run")
    events = [evaluation_event(raw["key"], first_value(raw, "score", "value"), raw.get("comment"))]
    if correction := raw.get("correction"):
        if isinstance(correction, dict) and correction.keys() == {"score"}:
            # A person overruled an evaluator's score.
            events = [evaluation_event(raw["key"], correction["score"], raw.get("comment"))]
        else:
            if isinstance(correction, dict):
                correction = _return_value(correction.get("outputs") or correction)
            time = parse_time(first_value(raw, "modified_at", "created_at"))
            events.append(evaluation_event("correction", correction, expected=True, time=time))
    return Span(raw.get("trace_id") or run, run, events=events, format="langsmith")
