"""Requests and responses that are logged apart: batch files, and OpenAI's stored completions."""

from stemloop.chat.message_formats import first_value
from stemloop.errors import Unreadable
from stemloop.formats.parsed_chat import ParsedChat
from stemloop.formats.rows import read_row
from stemloop.records import Json


def read_half(row: Json) -> tuple[str, Json] | None:
    """The name that pairs the record, and its side."""
    if (name := row.get("custom_id")) is not None:
        side: Json = {}
        if (request := first_value(row, "body", "params", "request")) is not None:
            side["request"] = request
        if result := row.get("result"):  # Anthropic
            failure = None if "message" in result else result.get("error") or result.get("type")
            side |= {"response": result.get("message"), "error": failure}
        elif "response" in row or "error" in row:
            side |= {"response": row.get("response"), "error": row.get("error")}
        return (str(name), side | {"batch": True}) if side else None
    if row.get("object") == "chat.completion" and isinstance(row.get("id"), str):
        return row["id"], {"response": row}
    name, _, index = str(row.get("id")).rpartition("-")
    if "role" in row and name.startswith("chatcmpl") and index.isdigit():
        return name, {"message": row, "index": int(index)}
    return None


def pair_halves(name: str, sides: list[Json]) -> list[ParsedChat]:
    def only(key: str) -> Json | None:
        found = [side for side in sides if key in side]
        if any(side[key] != found[0][key] for side in found):
            cause = f"{name!r:.60} names several {key}s; ingest each batch by itself"
            raise Unreadable("unpaired", cause)
        return found[0] if found else None

    asked, answered = only("request"), only("response")
    if listed := {side["index"]: side["message"] for side in sides if "message" in side}:
        if sorted(listed) != list(range(len(listed))):
            raise Unreadable("unpaired", f"some of the messages of {name} are missing")
        asked = {"request": {"messages": [listed[index] for index in sorted(listed)]}}
    if not asked or not answered:
        lack = "response" if asked else "request"
        raise Unreadable("unpaired", f"{name!r:.60} has no {lack}; ingest the file that has it too")
    row = {"id": name, "request": asked["request"], "response": answered["response"]}
    chats = read_row(row | {"error": answered.get("error")})
    for chat in chats:
        if answered.get("batch"):
            chat.meta["format"] = (
                "anthropic-batch" if chat.meta["format"] == "anthropic" else "openai-batch"
            )
    return chats
