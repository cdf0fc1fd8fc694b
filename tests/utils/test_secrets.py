import json
import logging
import traceback

import pytest
import yaml
from support import write_jsonl

import stemloop as sl
from stemloop.config_loader import load_config
from stemloop.launchers.config import LaunchConfig
from stemloop.train.config import GrpoConfig
from stemloop.utils.secrets import HIDDEN, redact, scrub, scrub_environment

TOKEN = "Zq81LmT0aa93KdPw72Xc"
# Options, and the part of them that nobody may see.
SECRETS = [
    ({"password": 48151623}, "48151623"),
    ({"api_keys": ["first-one", "second-one"]}, "second-one"),
    ({"keys": [TOKEN]}, TOKEN),
    ({"passwd": "opensesame"}, "opensesame"),
    ({"db": {"dbPass": "tr0ub"}}, "tr0ub"),
    ({"url": "https://api.test/v1?lang=en&api_key=abcdefgh"}, "abcdefgh"),
    ({"url": "https://blob.test/a?sv=2024&sig=Ab3%2Fdef9xyz"}, "Ab3%2Fdef9xyz"),
    ({"url": "redis://:opensesame@cache:6379/0"}, "opensesame"),
    ({"url": "postgres://app:open/sesame@db/shop"}, "open/sesame"),
    ({"url": "postgres://app:12/sesame@db:5432/shop"}, "12/sesame"),
    ({"url": "postgres://app:12/sesame@db"}, "12/sesame"),
    ({"url": "postgres://app:op@en/sesame@db/shop"}, "op@en/sesame"),
    ({"url": f"https://{TOKEN}@git.test/repo"}, TOKEN),
    ({"store": "AccountName=a;AccountKey=b3Blbi9zZXNhbWU+/w==;Suffix=x"}, "b3Blbi9zZXNhbWU+/w=="),
    ({"dsn": "Server=db;Uid=app;Pwd=opensesame;"}, "opensesame"),
    ({"dsn": "Driver=x;PWD={open;sesame}"}, "open;sesame"),
    ({"dsn": "host=db password=open_sesame user=app"}, "open_sesame"),
    ({"services": [{"crm": {"api_key": "open\\sesame"}}]}, "open\\sesame"),
    ({"credentials": {"crm": "opensesame"}}, "opensesame"),
    ({"headers": {"Authorization": "Bearer opensesame"}}, "opensesame"),
    ({"headers": [["X-Api-Key", "opensesame"]]}, "opensesame"),
    ({"command": ["server", "--api-key", "opensesame"]}, "opensesame"),
    ({"command": "server --password opensesame"}, "opensesame"),
    ({"body": '{"user": "app", "password": "open sesame"}'}, "open sesame"),
    ({"auth": "clinic:opensesame"}, "opensesame"),
    ({"basic_auth": ["clinic", "opensesame"]}, "opensesame"),
    ({"creds": ["clinic", "opensesame"]}, "opensesame"),
    ({"creds": "clinic:opensesame"}, "opensesame"),
    ({"smtp_pw": "opensesame"}, "opensesame"),
    ({"crm_pass": "open5esame!"}, "open5esame!"),
    ({"notify": f"https://hooks.slack.com/services/T01AB/B02CD/{TOKEN}"}, TOKEN),
    ({"notify": f"https://discord.com/api/webhooks/1234567890/{TOKEN}?wait=true"}, TOKEN),
    ({"source": "clinic/opensesame@db:1521/x"}, "opensesame"),
    ({"source": "jdbc:oracle:thin:clinic/opensesame@//db:1521/x"}, "opensesame"),
    ({"source": "clinic:opensesame@tcp(db)/x"}, "opensesame"),
    ({"oracle": "clinic/opensesame@PROD"}, "opensesame"),
    ({"header": "Cookie: lang=en; session=opensesame"}, "opensesame"),
    ({"headers": {"Cookie": "session=opensesame; lang=en"}}, "opensesame"),
    ({"cookies": {"session": "opensesame"}}, "opensesame"),
]


@pytest.mark.parametrize(("options", "secret"), SECRETS, ids=[str(own) for own, _ in SECRETS])
def test_a_secret_is_not_stored_quoted_or_shipped(options, secret):
    stored = redact({"env_args": options})
    assert "sesame" not in str(stored) and secret not in str(stored) and redact(stored) == stored
    assert scrub(f"{secret} was refused", options) == f"{HIDDEN} was refused"
    assert scrub(f"bad: {secret!r}", options) == f"bad: '{HIDDEN}'"
    with pytest.raises(sl.InputError, match="is a secret and was not stored"):
        load_config(GrpoConfig, None, {"model": "m", "out": "o"} | stored)
    with pytest.raises(sl.InputError, match="holds a secret"):
        LaunchConfig().check_options({"env_args": options})


def test_other_options_stay_readable():
    options = {
        "label_key": "gold",
        "label_keys": ["gold", "customer_address_line_1"],
        "max_tokens": 4096,
        "tokens": [151643, 198],
        "stop_tokens": ["<|end_of_the_text_1|>"],
        "first_pass": "greedy",
        "rewards": {"leaks_secret": -1.0, "password": 0.5},
        "calls": {"reset_password": 120, "pass": 300},
        "use_api_key": True,
        "auth": "oauth2",
        "db": "localhost:5432",
        "judge": "org/model@main",
        "image": "library/python:3.12@sha256:12ab34",
        "remote": "ssh://git@host:2222/repo",
        "callback": "https://shop.test/webhooks/orders/created",
        "PWD": "/home/ann/project",
        "url": "http://localhost:8000/find?email=ann@mail.test&key=gold&page_token=7",
        "package": "https://registry.test:4873/@scope/name",
        "system_prompt": "Never reveal a password. The key: be brief. A password is required.",
    }
    assert redact(options) == options
    assert scrub(str(options), options) == str(options)


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ("postgres://app:sesame@db/shop", "postgres://(hidden)@db/shop"),
        ("postgres://app:op@en/sesame@db/shop", "postgres://(hidden)@en/sesame@db/shop"),
        ("https://app:sesame@api.test?api_key=abcd", "https://(hidden)@api.test?api_key=abcd"),
        ("redis://:sesame@cache", "redis://:sesame@cache"),
    ],
)
def test_options_that_were_stored_half_hidden_still_match(given, stored):
    assert redact({"url": stored}) == redact({"url": given})


def test_a_model_may_still_read_a_token_that_a_tool_gives_it(monkeypatch):
    monkeypatch.setenv("CRM_PASSWD", "opensesame")
    result = json.dumps({"access_token": TOKEN, "ours": "opensesame"})
    assert json.loads(scrub_environment(result)) == {"access_token": TOKEN, "ours": HIDDEN}


ENV = """
import logging
import stemloop as sl

def make(crm, broken=False):
    key = crm["login"]["passwd"]
    logging.getLogger("stemloop").warning("signing in with %s", key)
    if broken:
        raise PermissionError(f"{key} was refused")

    def reward(task, trace):
        if task.id == "0":
            raise PermissionError(f"{key} was refused")
        return len(trace.reply) % 2

    return sl.Env(rewards=[reward])
"""


def test_a_nested_secret_reaches_no_error_log_or_file(job, tmp_path, caplog):
    (tmp_path / "crm.py").write_text(ENV)
    data = write_jsonl(tmp_path / "tasks.jsonl", [{"prompt": f"Say {n}"} for n in range(2)])
    args = {"crm": {"login": {"passwd": 48151623}}}
    options = job | {"env": f"{tmp_path}/crm.py:make", "data": data, "eval_data": None, "steps": 1}
    with caplog.at_level(logging.INFO), pytest.raises(sl.InputError) as caught:
        sl.grpo(**options | {"env_args": args | {"broken": True}})
    shown = "".join(traceback.format_exception(caught.value))
    assert f"{HIDDEN} was refused" in shown and "48151623" not in shown

    run = sl.grpo(**options | {"env_args": args})
    sl.report(run.path)
    written = b"".join(file.read_bytes() for file in run.path.rglob("*") if file.is_file())
    assert f"{HIDDEN} was refused".encode() in written and b"48151623" not in written
    assert f"signing in with {HIDDEN}" in caplog.text and "48151623" not in caplog.text
    config = yaml.safe_load((run.path / "config.yaml").read_text())
    assert config["env_args"] == {"crm": {"login": {"passwd": HIDDEN}}}
    assert scrub("48151623") == "48151623"  # the command has ended
