"""Using an MCP server's tools in an environment, through the official SDK."""

import asyncio
import os
import shlex
import tempfile
import threading
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack, ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from pydantic import SecretStr

from stemloop.envs.tools import Tool, format_tool_error, format_tool_result, inline_refs
from stemloop.errors import InputError, first_line, require, unknown
from stemloop.records import Json
from stemloop.utils.secrets import HIDDEN, redact, scrub_environment

MAX_TOOLS = 1000
# JSON-RPC codes for a broken server or connection, as opposed to a rejected call.
SERVER_ERROR_CODES = {-32000, -32001, -32600, -32601, -32603, -32700}
INTERNAL_ERROR = -32603
HTTP_ERROR = "Server returned an error response"  # the SDK gives that code to an HTTP error too


class McpTools(list[Tool]):
    """A list of tools. The connection closes on `close()`, on leaving a `with` block, when the
    tools are garbage collected, or at exit.
    """

    def __init__(self, tools: Sequence[Tool], server: "_Connection") -> None:
        super().__init__(tools)
        self.close = server.close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def mcp_tools(
    server: str | Sequence[str | Path],
    *,
    only: Sequence[str] | None = None,
    env: Mapping[str, str] | None = None,
    headers: Mapping[str, str] | None = None,
    timeout: float = 30,
) -> McpTools:
    """Connect to an MCP server and return its tools, to pass as `Env(tools=...)`.

    Args:
        server: A URL, for streamable HTTP, or a command that starts the server.
        only: The names of the tools to use. By default, all of them.
        env: Environment variables for a command. It inherits none of this process's secrets.
        headers: HTTP headers for a URL.
        timeout: Seconds for the server to start and list its tools.
    """
    require("mcp", "mcp", "mcp_tools")
    is_url = isinstance(server, str) and server.lower().startswith(("http://", "https://"))
    if env if is_url else headers:
        raise InputError("env is for a server that is a command, and headers for one at a URL")
    _check_string_dict("env", env or {})
    _check_string_dict("headers", headers or {})
    try:
        command = shlex.split(server) if isinstance(server, str) else [str(w) for w in server]
        name = urlsplit(command[0]).hostname if is_url else Path(command[0]).name
    except (ValueError, TypeError, IndexError) as error:
        raise InputError("an MCP server is a URL, or a command and its arguments") from error
    connection = _Connection(str(name), env or {}, headers or {})
    try:
        listed = connection.open(str(server) if is_url else command, env, headers, timeout)
        offered = {tool.name: tool for tool in listed}
        wanted = list(offered) if only is None else [only] if isinstance(only, str) else only
        for key in set(wanted) - offered.keys():
            raise InputError(f"the MCP server {name}: {unknown('tool', key, offered)}")
        if not wanted:
            raise InputError(f"the MCP server {name} gives no tools")
        return McpTools([connection.tool(offered[key]) for key in wanted], connection)
    except BaseException:
        connection.close()
        raise


def _check_string_dict(option: str, given: object) -> None:
    if not isinstance(given, Mapping):
        raise InputError(f"an MCP server's {option} must be a dict of names and texts")
    for key, value in given.items():
        if not isinstance(value, str):
            kind = type(value).__name__
            raise InputError(f"an MCP server's {option}: {key} must be text, not {kind}")


class _Connection:
    """One connection for all episodes, in a thread of its own, so that it outlives a job."""

    def __init__(self, name: str, env: Mapping[str, str], headers: Mapping[str, str]) -> None:
        from anyio.from_thread import start_blocking_portal

        self.name = name
        secret = [value for key, value in env.items() if redact({key: value})[key] != value]
        for key, value in headers.items():
            is_login = key.lower().endswith(("authorization", "cookie"))
            if is_login or redact({key: value})[key] != value:
                secret.append(value.rpartition(" ")[2])
        self._secrets = [SecretStr(value) for value in secret if len(value) >= 8]
        self._stack = ExitStack()
        # Its stderr would garble our output, and could carry its secrets into our logs.
        self._stderr = self._stack.enter_context(tempfile.TemporaryFile("a+"))  # noqa: SIM115
        self._portal = self._stack.enter_context(start_blocking_portal())
        portal_thread = self._portal.call(threading.current_thread)
        self.close = weakref.finalize(self, _close, self._stack, portal_thread)

    def open(self, target: str | list[str], env: Any, headers: Any, timeout: float) -> list[Any]:
        ready: Future[tuple[Any, list[Any]]] = Future()
        task = self._portal.start_task_soon(_connect, target, env, headers, self._stderr, ready)
        self._stack.callback(task.cancel)
        try:
            self._client, tools = ready.result(timeout)
        except Exception as error:
            cause = _describe_error(error) if ready.done() else f"no answer within {timeout:g} s"
            message = f"can't use the MCP server {self.name}: {cause}{self._stderr_tail()}"
            raise InputError(self._scrub(message)) from None
        return tools

    def tool(self, listed: Any) -> Tool:
        schema = dict(listed.input_schema)
        with suppress(KeyError, AttributeError, TypeError):  # odd references stay as they are
            top_level = {key: value for key, value in schema.items() if key != "$defs"}
            schema = inline_refs(top_level, schema.get("$defs", {}))

        def bind(arguments: Json, task: Any, state: Any) -> Any:
            return partial(self._call, listed.name, arguments)

        return Tool(listed.name, (listed.description or "").strip(), schema, bind)

    async def _call(self, name: str, arguments: Json) -> str:
        from mcp import MCPError

        if not self.close.alive:
            raise ConnectionError(f"the MCP server {self.name} has been closed")
        try:
            running = self._portal.start_task_soon(self._client.call_tool, name, arguments)
            result = await asyncio.wrap_future(running)
        except Exception as error:
            if isinstance(error, MCPError) and error.code not in SERVER_ERROR_CODES:
                return format_tool_error(self._scrub(error.message))
            failure = f"the MCP server {self.name} failed: {_describe_error(error)}"
            crashed = getattr(error, "code", None) == INTERNAL_ERROR and HTTP_ERROR not in failure
            raise (RuntimeError if crashed else ConnectionError)(self._scrub(failure)) from None
        text = "\n".join(map(_block_text, result.content))
        if not text and result.structured_content is not None:
            text = format_tool_result(result.structured_content)
        return format_tool_error(self._scrub(text)) if result.is_error else self._scrub(text)

    def _stderr_tail(self) -> str:
        with open(os.dup(self._stderr.fileno()), "rb") as file:
            file.seek(max(os.fstat(file.fileno()).st_size - 2**16, 0))
            lines = self._scrub(file.read().decode(errors="replace")).strip().splitlines()
        return f". Its stderr ends: {lines[-1][:300]}" if lines else ""

    def _scrub(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret.get_secret_value(), HIDDEN)
        return scrub_environment(text)


async def _connect(
    target: str | list[str], env: Any, headers: Any, stderr: Any, ready: Future[Any]
) -> None:
    """Connect, and stay connected until cancelled. The SDK then ends the process."""
    import httpx2
    from mcp import Client, StdioServerParameters, stdio_client
    from mcp.client.streamable_http import streamable_http_client

    try:
        async with AsyncExitStack() as stack:
            if isinstance(target, str):  # tool_timeout is the limit on a call
                http = httpx2.AsyncClient(headers=headers, timeout=httpx2.Timeout(None, connect=30))
                await stack.enter_async_context(http)
                transport = streamable_http_client(
                    target, http_client=http, keep_open_on_network_error=True
                )
            else:
                process = StdioServerParameters(command=target[0], args=target[1:], env=env)
                transport = stdio_client(process, stderr)
            client = await stack.enter_async_context(Client(transport, validate_tool_results=False))
            tools = list((page := await client.list_tools()).tools)
            while page.next_cursor and len(tools) <= MAX_TOOLS:
                tools += (page := await client.list_tools(cursor=page.next_cursor)).tools
            if len(tools) > MAX_TOOLS:
                raise ValueError(f"it lists over {MAX_TOOLS} tools, the limit")
            ready.set_result((client, tools))
            await asyncio.Event().wait()
    except Exception as error:
        if not ready.done():
            ready.set_exception(error)


def _close(stack: ExitStack, portal_thread: threading.Thread) -> None:
    if threading.current_thread() is portal_thread:  # by GC; it can't join itself
        threading.Thread(target=stack.close).start()
    else:
        stack.close()


def _describe_error(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return first_line(error)


def _block_text(block: Any) -> str:
    text = getattr(getattr(block, "resource", block), "text", None)
    if text is None and block.type == "resource_link":
        return str(block.uri)
    return f"[{block.type} left out]" if text is None else str(text)
