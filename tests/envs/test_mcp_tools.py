"""A real MCP server's tools as an environment's."""

import gc
import json
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from support import free_port

import stemloop as sl
from stemloop.chat.tool_parsers import ParsedReply
from stemloop.envs.config import EnvConfig
from stemloop.envs.mcp import mcp_tools
from stemloop.envs.source_hash import hash_sources
from stemloop.rollout.env_runner import EnvRunner
from stemloop.rollout.episode import AgentReply
from stemloop.rollout.scheduler import play_all

SHOP = [sys.executable, Path(__file__).with_name("mcp_shop.py")]
HAT = ("stock", {"item": {"name": "hat"}})


def play(tools, *calls, **options):
    """An episode of its own job that makes these calls."""
    env = sl.Env(tools=tools)
    asked = [{"name": name, "arguments": arguments} for name, arguments in calls]
    lines = iter([ParsedReply("", asked), ParsedReply("Done.")])

    async def respond(trace):
        return AgentReply(next(lines))

    task = env.with_tools(sl.Task("0", [{"role": "user", "content": "Go."}]))
    runner = EnvRunner(env, EnvConfig(**options))
    (trace,) = play_all([lambda _: runner.play(task, respond)], 1)
    runner.close()
    return trace


def check_life_and_death(tools):
    schema = tools[0].schema["function"]
    assert (schema["name"], schema["description"]) == ("stock", "Say how many are left.")
    assert schema["parameters"]["properties"]["item"]["required"] == ["name"]
    trace = play(tools, HAT, ("stock", {"item": {"name": "cat"}}), ("stock", {}))
    left, unknown, wrong = trace.tool_results
    assert (trace.status, left) == ("ok", "3")
    assert "no such item: cat" in json.loads(unknown)["error"]
    assert "item" in json.loads(wrong)["error"]
    assert "tool_timeout" in play(tools, ("hang", {}), tool_timeout=0.2).meta["error"]
    assert play(tools, ("stock", {"item": {"name": "bomb"}})).status == "failed"
    assert play(tools, HAT).tool_results == ["3"]
    for call in [("die", {}), HAT]:
        trace = play(tools, call)
        assert trace.status == "error" and "the MCP server" in trace.meta["error"]


def test_over_stdio(monkeypatch, capfd):
    monkeypatch.setenv("OUR_API_KEY", "ours-0123456789")
    with mcp_tools(SHOP, env={"SHOP_API_KEY": "its-0123456789", "SHOP_NAME": "corner"}) as tools:
        before = hash_sources(sl.Env(tools=tools))
        assert "[None, '(hidden)', 'corner']" in play(tools, ("settings", {})).tool_results[0]
        assert hash_sources(sl.Env(tools=tools)) == before
        check_life_and_death(tools)
    assert "chatter" not in "".join(capfd.readouterr())
    assert "has been closed" in play(tools, HAT).meta["error"]


@pytest.mark.slow
def test_over_http():
    port = free_port()
    process = subprocess.Popen([*SHOP, str(port)], stderr=subprocess.DEVNULL)
    try:
        while process.poll() is None:
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", port)):
                    break
            time.sleep(0.1)
        url = f"http://127.0.0.1:{port}/mcp"
        with mcp_tools(url, headers={"Authorization": "Bearer its-0123456789"}) as tools:
            assert play(tools, ("settings", {})).tool_results[0].endswith("Bearer (hidden)")
            check_life_and_death(tools)
        with pytest.raises(sl.InputError, match=r"can't use the MCP server 127\.0\.0\.1"):
            mcp_tools(url)
    finally:
        process.kill()
        process.wait()


@pytest.mark.slow
def test_the_process_lives_as_long_as_its_tools():
    tool = mcp_tools(SHOP, only=["settings"])[0]
    gc.collect()
    pid = int(play([tool], ("settings", {})).tool_results[0].split()[0])
    assert psutil.pid_exists(pid)
    del tool
    deadline = time.monotonic() + 30
    while psutil.pid_exists(pid):  # the episode's thread may hold the tool a moment longer
        assert time.monotonic() < deadline
        gc.collect()


@pytest.mark.parametrize(
    ("code", "options", "words"),
    [
        ("exit('bad key ' + os.environ['A_TOKEN'])", {}, r"stderr ends: bad key \(hidden\)"),
        ("time.sleep(999)", {"timeout": 0.3}, "no answer within 0.3 s"),
        ("", {"headers": {"a": "b"}}, "headers for one at a URL"),
    ],
)
def test_a_server_that_does_not_start_is_refused_and_ended(code, options, words):
    before = psutil.Process().children()
    command = [sys.executable, "-c", f"import os, time; {code}"]
    with pytest.raises(sl.InputError, match=words):
        mcp_tools(command, env={"A_TOKEN": "its-0123456789abcdef"}, **options)
    assert psutil.Process().children() == before


@pytest.mark.parametrize("server", ["", "'", [], "/no/such/program"])
def test_what_is_no_server_is_refused(server):
    with pytest.raises(sl.InputError, match="MCP server"):
        mcp_tools(server)


@pytest.mark.parametrize(
    ("server", "options", "words"),
    [
        (SHOP, {"env": {"API_KEY": None}}, "env: API_KEY must be text, not NoneType"),
        (SHOP, {"env": ["A=1"]}, "env must be a dict"),
        ("http://127.0.0.1:1/mcp", {"headers": {"Authorization": None}}, "headers: Authorization"),
    ],
)
def test_settings_that_are_not_text_are_named(server, options, words):
    with pytest.raises(sl.InputError, match=words):
        mcp_tools(server, **options)
