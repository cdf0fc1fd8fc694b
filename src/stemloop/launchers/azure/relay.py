"""The entry point of an endpoint's container: a proxy in front of `stemloop serve`.

Azure's gateway checks the endpoint's key, and nothing else can reach this port. The container never
learns that key. So the server gets a random key, and this proxy adds it to each request.
"""

import argparse
import asyncio
import os
import secrets
import signal
import socket
import sys
from asyncio import StreamReader, StreamWriter
from contextlib import closing, suppress
from functools import partial

REPLACED_HEADERS = (b"authorization", b"x-api-key", b"connection")
NOT_READY = b"HTTP/1.1 503 Service Unavailable\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"
CONNECTION_ERRORS = (OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError)


async def _pipe(source: StreamReader, sink: StreamWriter) -> None:
    with closing(sink), suppress(OSError):
        while chunk := await source.read(2**16):
            sink.write(chunk)
            await sink.drain()


async def relay(port: int, key: str, incoming: StreamReader, outgoing: StreamWriter) -> None:
    """Forward one request and close, so bodies need no parsing and streams are not buffered."""
    with closing(outgoing), suppress(*CONNECTION_ERRORS):
        head = (await incoming.readuntil(b"\r\n\r\n")).split(b"\r\n")[:-2]
        try:
            reply, request = await asyncio.open_connection("127.0.0.1", port)
        except OSError:
            return outgoing.write(NOT_READY)
        kept = [line for line in head if line.partition(b":")[0].lower() not in REPLACED_HEADERS]
        added = [f"x-api-key: {key}".encode(), b"connection: close", b"\r\n"]
        request.write(b"\r\n".join([*kept, *added]))
        await asyncio.gather(_pipe(incoming, request), _pipe(reply, outgoing))


async def serve(host: str, port: int, arguments: list[str]) -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        inner, key = free.getsockname()[1], secrets.token_urlsafe(32)
    listener = await asyncio.start_server(partial(relay, inner, key), host, port)
    server = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "stemloop", "serve", *arguments),
        *("--host", "127.0.0.1", "--port", str(inner)),
        env=os.environ | {"STEMLOOP_API_KEY": key},
    )
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, server.terminate)
    with closing(listener):
        return await server.wait()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("arguments", nargs="*", help="for `stemloop serve`")
    args = parser.parse_args()
    if not (mounted := os.environ.get("AZUREML_MODEL_DIR")):
        sys.exit("error: this proxy checks no key, so it runs only behind an endpoint of Azure ML")
    arguments = ["--model", os.path.join(mounted, "model"), *args.arguments]
    sys.exit(asyncio.run(serve(args.host, args.port, arguments)))


if __name__ == "__main__":
    main()
