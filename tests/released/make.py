"""Write project.tar.xz: a user's project with everything that commit 142eb38 stores.

    mkdir /tmp/old && git archive 142eb38 | tar -x -C /tmp/old
    PYTHONPATH=/tmp/old/src:tests python -m released.make

Run it only to add a case, and only on that commit. Its `recorded.json` holds what that commit
answered, for the tests to compare with. With the same PYTHONPATH, the tests must pass too.
"""

import gzip
import hashlib
import io
import logging
import os
import random
import shlex
import shutil
import socket
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from contextlib import chdir, contextmanager
from json import dumps
from pathlib import Path
from unittest.mock import patch

import httpx2
import pytest
import torch
from released import mock_server, project
from released.project import BUILT_AT, CPU, read_json, read_rows
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import stemloop as sl

RELEASED_SOURCES = "d4062f4bbb73ef08936739730573ccbad6cd2502574aff591458c0046da20e7f"
RNG = random.Random(0)
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
REWARDS = f'''
import stemloop as sl


def make_env(letter):
    def has_letter(task, trace):
        return float(letter in trace.reply)

    return sl.Env(rewards=[has_letter])


def is_short(task, trace):
    return 1 / (1 + len(trace.reply.encode()))


def fragile(task, trace):
    return trace.reply.count("z") / (0 if task.id == "t3" else 1)


def stock(item: str) -> int:
    """Say how many of an item are in stock."""
    return sum(item.encode())


def looked_up(task, trace):
    return float(trace.reply == str(stock(task.info["item"])))


def expert(task):
    yield (yield dict(name="stock", arguments=dict(item=task.info["item"])))


def shop():
    return sl.Env(tools=[stock], rewards=[looked_up], reference=expert, max_turns=3)


def judged():
    judge = sl.Judge("It is polite.", model="judge", base_url="{mock_server.URL}/v1", cache="judge")
    return sl.Env(rewards=[judge], threshold=0.3)
'''
AGENT = """
import json
import urllib.request


def play(task, base_url):
    body = json.dumps(dict(model="any", messages=task.messages)).encode()
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(base_url + "/chat/completions", body, headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
        return len(json.load(answer)["choices"][0]["message"]["content"].encode()) / 12
"""
MLFLOW_AGENT = """
import mlflow

mlflow.set_tracking_uri("sqlite:///mlflow.db")
mlflow.set_experiment("support")
for question in ("Where is my hat?", "Where are my boots?"):
    with mlflow.start_span("llm", "CHAT_MODEL") as span:
        span.set_inputs({"model": "m", "messages": [{"role": "user", "content": question}]})
        span.set_outputs({"choices": [{"message": {"role": "assistant", "content": "Here."}}]})
mlflow.flush_trace_async_logging()
"""


def write_rows(path, rows):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("".join(dumps(row) + "\n" for row in rows))


def python(*arguments):
    subprocess.run([sys.executable, *arguments], check=True)


def prompts(count):
    return [" ".join("".join(RNG.sample("abcdefghijk", 4)) for _ in range(3)) for _ in range(count)]


def chat(prompt, reply="zx"):
    roles = {"user": prompt, "assistant": reply}
    return {"messages": [{"role": role, "content": text} for role, text in roles.items()]}


def make_base_model():
    names = ["<|im_start|>", "<|im_end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(names[:2])
    ends = {"eos_token": names[1], "pad_token": names[1]}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, chat_template=CHATML, **ends)
    tokenizer.save_pretrained("base")
    torch.manual_seed(0)
    sizes = {"vocab_size": len(names), "hidden_size": 16, "intermediate_size": 16}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 4096}
    ids = {"eos_token_id": 1, "pad_token_id": 1, "bos_token_id": None}
    model = LlamaForCausalLM(LlamaConfig(**sizes, **ids, initializer_range=0.2))
    # It learns to end its replies, mostly "ok": the gate trusts no baseline that is cut off.
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(100):
        chats = [chat(p, r) for p, r in zip(prompts(5), ["ok"] * 3 + ["zx", "my"], strict=True)]
        tokens = tokenizer.apply_chat_template([c["messages"] for c in chats], return_dict=False)
        batch = torch.tensor(tokens)[:, :-1]
        labels = torch.where(torch.arange(batch.shape[1]) < batch.shape[1] - 3, -100, batch)
        model(batch, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained("base")


def make_inputs():
    Path("rewards.py").write_text(REWARDS)
    Path("agent.py").write_text(AGENT)
    write_rows("train.jsonl", [{"prompt": p} for p in prompts(9)])
    write_rows("repeated.jsonl", [{"prompt": p} for p in prompts(5) * 2])
    write_rows("chats.jsonl", map(chat, prompts(10)))
    write_rows("chats-test.jsonl", map(chat, prompts(3)))
    write_rows("repeated-chats.jsonl", [chat(p, r) for p in prompts(5) for r in ("zx", "my")])
    questions = zip(prompts(6), "ABBABB", strict=True)
    write_rows(
        "mcq.jsonl", [{"question": p, "A": "x", "B": "y", "answer": a} for p, a in questions]
    )
    for name in ("train", "chats"):
        write_rows(f"{name}-overlap.jsonl", read_rows(f"{name}.jsonl")[::4])
    tests = [
        {"id": f"t{i}", "prompt": p, "item": p.split()[i % 3 // 2], "difficulty": f"d{i % 2}"}
        for i, p in enumerate(prompts(12))
    ]
    write_rows("test.jsonl", tests)
    # Some hold an address, so that the curated data depends on how it is redacted.
    asked = [f"{p} ann{i}@example.com" if i % 5 == 0 else p for i, p in enumerate(prompts(20))]
    write_rows("logs/chats.jsonl", [*map(chat, asked), chat(asked[1]), chat("and?", "")])
    write_rows("logs/other.jsonl", [{"level": "info", "text": "not a conversation"}])


@contextmanager
def stopped_at(message, error=KeyboardInterrupt):
    """Expect the block to end with `error`, which is raised when it logs `message`."""

    def stop(record):
        if record.getMessage().startswith(message):
            raise error
        return True

    logging.getLogger("stemloop").addFilter(stop)
    with pytest.raises(error):
        yield
    logging.getLogger("stemloop").removeFilter(stop)


def make_runs():
    for name, options in project.RUNS.items():
        if name == "sft-killed":  # after step 3, whose metrics are written but not its weights
            with stopped_at("train  3/", SystemExit):
                project.train(name)
        elif name in project.UNFINISHED_RUNS:
            with stopped_at(f"train  2/{options['steps']}"):
                project.train(name)
        else:
            project.train(name)
    sl.sft(**project.SHARDED_RUN | {"backend": {"device": "cpu", "workers": 2}})
    sl.report("runs/grpo")
    sl.sft(**project.TRACKED_RUN)
    shutil.rmtree("tracked/wandb")  # the library's own files, which name the machine
    sl.export(model="runs/grpo", out="exports/merged")
    sl.export(model="runs/grpo", out="exports/mlflow", format="mlflow")


def make_evals(server):
    from stemloop.evals.journal import Journal

    for model in ("runs/sft-full", "base", "runs/grpo"):
        sl.promote(model=model, name="shop", force=True)
    sl.rollback("shop")
    for name in project.EVALS:
        project.evaluate(name)
    assert not any(read_json(f"evals/{name}/summary.json")["truncated"] for name in ("sft", "prod"))
    assert sl.gate(candidate="evals/sft", baseline="evals/prod")["verdict"] == "pass"
    sl.gate(candidate="evals/base", baseline="evals/hosted", protect=["difficulty"])
    sl.promote(model="base", name="shop@staging", force=True)
    sl.promote(model="runs/sft", name="shop@staging", verdict="evals/sft")

    add = Journal.add

    def add_and_stop(journal, traces):
        add(journal, traces)
        if len(journal.rows) >= 4:
            raise KeyboardInterrupt

    for name in project.UNFINISHED_EVALS:
        with patch.object(Journal, "add", add_and_stop), pytest.raises(KeyboardInterrupt):
            project.evaluate(name)
    project.evaluate("reward-raised")
    with patch.object(server, "failing", read_rows("test.jsonl")[3]["prompt"]):
        project.evaluate("endpoint-failed")
    sl.score("evals/hosted/traces.jsonl", **project.SCORE)
    sl.audit(**project.AUDIT)


def make_traces():
    def talk(url):
        def post(route, **body):
            answer = httpx2.post(f"{url}/v1/{route}", json=body, trust_env=False)
            return answer.raise_for_status().json()

        ids = []
        for text in ("Where is my hat?", "Cancel order 17.", "Do you sell boots?"):
            ask = {"messages": [{"role": "user", "content": text}], "temperature": 0}
            ids.append(post("chat/completions", model="shop", max_tokens=4, **ask)["id"])
        post("feedback", id=ids[0], score=1, comment="quick", info={"answer": "ok"})
        post("feedback", id=ids[1], score=0, correction="It is cancelled.")

    project.while_serving(talk, model="shop@staging", record="recording.jsonl")
    sl.ingest(*project.INGEST, out="ingested/traces.jsonl")
    sl.curate("ingested/traces.jsonl", out="curated", holdout=0.2)
    python("-c", MLFLOW_AGENT)
    python("-m", "stemloop", *project.PULL)
    Path("mlflow.db").unlink()


def make_loops():
    assert project.loop("promoted")["outcome"] == "promoted"
    assert project.loop("rejected")["outcome"] == "fail"
    with stopped_at("train  1/2"):
        project.loop("interrupted")


def make_states():
    with sl.session("base", lora_rank=2, **CPU) as session:
        project.session_step(session)
        session.save("mine")
        session.export("exports/adapter")
        recorded = {"session": project.session_step(session)}

    def save(service):
        client = service.create_lora_training_client("m", rank=2, seed=1).result()
        return {
            "saved": project.tinker_step(client),
            "run": client.model_id,
            "state": client.save_state("one").result().path,
            "sampler": client.save_weights_for_sampler("one").result().path,
            "next": project.tinker_step(client),
        }

    return recorded | {"tinker": project.with_tinker(save)}


def make_job(server):
    """Launch a job, and then do as the cluster would: unpack it and run its command."""
    cluster = {"ray_address": mock_server.URL, "ray_runs": f"{BUILT_AT}/cluster/runs"}
    options = project.SFT | {"out": "fetched/remote", "save_every": 1}
    job = sl.launch("ray", **options, job={"command": "sft", **cluster})
    zipfile.ZipFile(io.BytesIO(server.package)).extractall("cluster/job")
    command = shlex.split(server.job["entrypoint"])
    log = subprocess.check_output([sys.executable, *command[1:]], cwd="cluster/job")
    # Only the lines that carry the run: others name this machine's Python.
    frames = [line for line in log.splitlines(keepends=True) if line.startswith(b"::stemloop")]
    Path("cluster/log.txt").write_bytes(b"".join(frames))
    job.fetch()
    for lost in ("model", "checkpoints/step-000002"):  # as if the node had died in step 2
        shutil.rmtree(f"cluster/runs/remote/{lost}")
    return {"job_command": command}


def observe():
    """What the released code makes of the project. This changes the project."""
    runs = [Path("runs", name) for name in ("sft", "sft-full", "grpo", "grpo-full", "grpo-async")]
    found = [path for run in runs for kind in ("model", "checkpoints/*") for path in run.glob(kind)]
    found += ["shop@1", "shop@2", "shop@3", "shop@prod", "shop@staging", "looped@prod"]
    found += ["exports/merged", "exports/adapter", "runs/sessions/mine"]
    recorded = {"logprobs": {str(model): project.logprobs(model) for model in found}}
    recorded |= {"models": sl.models()["models"], "runs": {}}
    for name in reversed(project.RUNS):  # each before the run that it starts from
        run = sl.Run(f"runs/{name}")
        best, step = run.best, int(max(run.path.glob("checkpoints/*")).name[5:])
        rows = [row for row in project.go_on(name).metrics if row["step"] > step]
        if name.startswith("grpo"):
            for row in rows:
                row["task_ids"] = project.task_ids(run.path, row["phase"], row["step"])
        recorded["runs"][name] = {"best": best and best.name, "step": step, "next_rows": rows}
    rows = sl.sft(**project.SHARDED_RUN | {"steps": 4}).metrics
    return recorded | {"sharded_losses": [row["loss"] for row in rows]}


def pack(folder):
    private = [sys.prefix, Path(sl.__file__).parents[1], Path(__file__).parent, Path.home()]
    private = [f"{path}/" for path in private] + [f'"{socket.gethostname()}"']
    with tarfile.open(project.ARCHIVE, "w:xz", preset=9) as archive:
        for path in sorted(filter(Path.is_file, folder.rglob("*"))):
            content = path.read_bytes()
            plain = gzip.decompress(content) if path.suffix == ".gz" else content
            assert not [text for text in private if text.encode() in plain], path
            if BUILT_AT.encode() in content:
                assert b"\0" not in content, f"the tests can't replace the root in {path}"
            member = tarfile.TarInfo(path.relative_to(folder).as_posix())
            member.size, member.mode = len(content), path.stat().st_mode & 0o777
            archive.addfile(member, io.BytesIO(content))


def main():
    sources = sorted(Path(sl.__file__).parent.rglob("*.py"))
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()
    assert digest == RELEASED_SOURCES, "put the src folder of commit 142eb38 on PYTHONPATH"
    Path(BUILT_AT, "tmp").mkdir(parents=True)
    os.environ.update(project.VARIABLES, PYTHONPATH=str(Path(sl.__file__).parents[1]))
    os.environ["TMPDIR"] = tempfile.tempdir = f"{BUILT_AT}/tmp"
    with chdir(BUILT_AT), mock_server.running() as server:
        make_base_model()
        make_inputs()
        make_runs()
        make_evals(server)
        make_traces()
        make_loops()
        recorded = make_states() | make_job(server)
        junk = shutil.ignore_patterns("tmp", "__pycache__", "mlruns")
        stored = Path(shutil.copytree(".", "tmp/stored", ignore=junk))
        (stored / "recorded.json").write_text(dumps(recorded | observe(), indent=1))
        pack(stored)
    shutil.rmtree(BUILT_AT)


if __name__ == "__main__":
    main()
