"""An MCP server for the tests: over stdio or, given a port, over streamable HTTP."""

import asyncio
import os
import sys

from mcp import MCPError
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel

server = MCPServer("shop")


class Item(BaseModel):
    name: str


@server.tool()
def stock(item: Item) -> int:
    """Say how many are left."""
    if item.name == "bomb":
        raise MCPError(-32603, "it blew up")
    if item.name != "hat":
        raise ToolError(f"no such item: {item.name}")
    return 3


@server.tool()
def settings(ctx: Context) -> str:
    """Say what the server was given."""
    print("chatter on stderr", file=sys.stderr, flush=True)
    headers = getattr(ctx.request_context.request, "headers", {})
    given = [os.environ.get(name) for name in ("OUR_API_KEY", "SHOP_API_KEY", "SHOP_NAME")]
    return f"{os.getpid()} {given} {headers.get('authorization')}"


@server.tool()
async def hang() -> str:
    """Never answer."""
    await asyncio.Event().wait()


@server.tool()
def die() -> str:
    """End the server."""
    os._exit(1)


if __name__ == "__main__":
    if sys.argv[1:]:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
    else:
        server.run()
