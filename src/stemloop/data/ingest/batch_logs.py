"""Pairing requests and responses that were logged apart: batch files and stored completions."""

from stemloop.chat.message_formats import first_value
from stemloop.errors import Unreadable
from stemloop.formats.parsed_chat import ParsedChat
from stemloop.formats.rows import read_row
from stemloop.records import Json


def read_half(row: Json) -> tuple[str, Json] | None:
    """If the row is half of a call, return the id that pairs it and what it holds."""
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
    """Parse the call that the halves with one id make up."""

    def only(key: str) -> Json | None:
        found = [side for side in sides if key in side]
        if any(side[key] != found[0][key] for side in found):
            cause = f"{name!r:.60} names several {key}s; ingest each batch by itself"
            raise Unreadable("unpaired", cause)
        return found[0] if found else None

    request, response = only("request"), only("response")
    if messages := {side["index"]: side["message"] for side in sides if "message" in side}:
        if sorted(messages) != list(range(len(messages))):
            raise Unreadable("unpaired", f"some of the messages of {name} are missing")
        request = {"request": {"messages": [messages[index] for index in sorted(messages)]}}
    if not request or not response:
        missing = "response" if request else "request"
        cause = f"{name!r:.60} has no {missing}; ingest the file that has it too"
        raise Unreadable("unpaired", cause)
    row = {"id": name, "request": request["request"], "response": response["response"]}
    chats = read_row(row | {"error": response.get("error")})
    for chat in chats:
        if response.get("batch"):
            provider = "anthropic" if chat.meta["format"] == "anthropic" else "openai"
            chat.meta["format"] = f"{provider}-batch"
    return chats
