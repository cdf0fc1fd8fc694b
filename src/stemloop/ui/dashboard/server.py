"""The dashboard's process: `python -m stemloop.ui.dashboard.server PARENT FOLDER PORT...`.

It takes the first free port, prints its URL before the slow imports, and exits with its parent.
The URL's path is a random token, so every request carries it. A cookie would not do: browsers send
it to every port of a host, and so to the servers of the machine's other users.
"""

import contextlib
import importlib
import logging
import os
import secrets
import socket
import sys
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Message, Receive, Scope, Send

HERE = Path(__file__).parent
LOOPBACK = ("127.0.0.1", "localhost")
# A Content-Security-Policy: whatever gets into the page, the browser contacts no other host.
CSP = (
    b"default-src 'self' data: blob: 'unsafe-inline' 'unsafe-eval'; "
    b"frame-ancestors 'self'; form-action 'none'"
)
REFUSAL = b"Open the whole URL that Stemloop printed, with its token, as 127.0.0.1 or localhost."
OPTIONS: dict[str, Any] = {
    "browser.gatherUsageStats": False,
    "client.disableDataExport": True,  # its CSV export does not escape formulas
    "client.showErrorDetails": "type",
    "client.showErrorLinks": False,
    "client.toolbarMode": "viewer",
    "global.developmentMode": False,
    "logger.level": "error",
    "runner.magicEnabled": False,
    "runner.postScriptGC": False,
    "secrets.files": [],
    "server.address": LOOPBACK[0],
    "server.fileWatcherType": "none",
    "server.headless": True,
    "server.showEmailPrompt": False,
    "theme.baseFontSize": 15,
    "theme.light.primaryColor": "#2f6fde",
    "theme.dark.primaryColor": "#5b93f5",
}


def listen(ports: list[int]) -> socket.socket:
    for port in ports[:-1]:
        with contextlib.suppress(OSError):
            return socket.create_server((LOOPBACK[0], port))
    return socket.create_server((LOOPBACK[0], ports[-1]))


def is_local(host: str, origin: str | None) -> bool:
    """Whether a request's Host is loopback, and its Origin, if any, is our own page."""
    same_origin = origin is None or origin.partition("://")[2] == host
    return same_origin and host.partition(":")[0] in LOOPBACK


def has_token(path: str, token: str) -> bool:
    given = path.removeprefix("/").partition("/")[0]
    return secrets.compare_digest(given.encode(errors="replace"), token.encode())


def require_token(app: "ASGIApp", token: str) -> "ASGIApp":
    """Refuse every request that lacks the token or comes from another site.

    Streamlit's own origin check would contact an outside host to learn our IP address.
    """

    async def guard(scope: "Scope", receive: "Receive", send: "Send") -> None:
        async def with_policy(message: "Message") -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"content-security-policy", CSP)]
            await send(message)

        headers = {key: value.decode("latin-1") for key, value in scope.get("headers", [])}
        if scope["type"] == "lifespan" or (
            is_local(headers.get(b"host", ""), headers.get(b"origin"))
            and has_token(scope["path"], token)
        ):
            await app(scope, receive, with_policy)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await send({"type": "http.response.start", "status": 403, "headers": []})
            await send({"type": "http.response.body", "body": REFUSAL})

    return guard


def _configure(port: int, token: str) -> None:
    """Load only our options. The user's Streamlit config could name remote fonts or themes."""
    variables = {k: v for k, v in os.environ.items() if not k.startswith("STREAMLIT_")}
    os.environ.clear()
    os.environ.update(variables, HOME=str(HERE), USERPROFILE=str(HERE))
    with contextlib.chdir(HERE):
        from streamlit import config

        address = {"server.port": port, "server.baseUrlPath": token}
        config.get_config_options(True, OPTIONS | address)
    os.environ.clear()
    os.environ.update(variables)


def _exit_with(parent: int) -> None:
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(parent)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os._exit(0)


def main(parent: str, folder: str, *ports: str) -> None:
    threading.Thread(target=_exit_with, args=[int(parent)], daemon=True).start()
    try:
        listener = listen([int(port) for port in ports])
    except OSError as error:
        print(os.strerror(error.errno or 0))
        return
    port, token = listener.getsockname()[1], secrets.token_hex(16)
    print(f"http://{LOOPBACK[0]}:{port}/{token}", flush=True)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    # Warnings about a data file were already shown when it was trained on.
    logging.getLogger("stemloop").setLevel(logging.ERROR)
    _configure(port, token)
    import streamlit
    import uvicorn

    from stemloop.ui.dashboard.app import draw_page

    def script() -> None:
        draw_page(Path(folder))

    # The first chart needs pandas, so import it while the browser opens.
    threading.Thread(target=importlib.import_module, args=["pandas"], daemon=True).start()
    app = require_token(streamlit.App(script), token)
    uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])


if __name__ == "__main__":
    main(*sys.argv[1:])
