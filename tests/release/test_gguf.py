"""A GGUF export replies as the model did here. The oracles are llama.cpp and Ollama themselves."""

import functools
import json
import os
import re
import shutil
import string
import subprocess
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import gguf
import httpx2
import peft
import pytest
import support
import tiny_models
import torch
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import (
    AutoModelForCausalLM,
    GemmaTokenizer,
    LlamaTokenizer,
    PreTrainedTokenizerFast,
)
from transformers.convert_slow_tokenizer import generate_merges

import stemloop as sl
from stemloop.chat import fallback_templates as fallback
from stemloop.chat.messages import call_message
from stemloop.model.chat_format import load_chat_format
from stemloop.model.config import ModelConfig
from stemloop.model.resolve import resolve_model
from stemloop.release.gguf import vocabulary
from stemloop.runs.registry import Registry

# Two environments, because in a shared one Ollama loads llama.cpp's libggml and crashes.
INSTALLED = [str(support.ROOT / ".venv" / name / "bin") for name in ("ollama", "llama")]
PROGRAMS = os.pathsep.join([*INSTALLED, os.environ["PATH"]])
TEXT = "I'LL pay   1234567 for CamelCase/paths/\n\n\tcafé, 日本語 🙂 it's   12 <b>&\\ \"done\""
FIELDS = {
    "city": {"type": "string", "description": 'A name, such as "Zürich": <b> & {more}, \\u003c'},
    "at": {"type": "array", "items": {"type": "integer"}},
    "unit": {"type": "string", "enum": ["C", "F"]},
}
SCHEMA = {"type": "object", "properties": FIELDS, "required": ["city", "at"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": about, "parameters": schema}}
    for name, about, schema in [
        ("weather", "The weather.", SCHEMA),
        ("clock", "The time.", {"type": "object", "properties": {}}),
    ]
]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
SHORT = [{"type": "function", "function": TOOLS[0]["function"] | {"parameters": CITY}}]
CALL = {"name": "weather", "arguments": {"city": "Oslo, <é>", "at": [9, 10]}}
CLOCK = {"name": "clock", "arguments": {}}


def says(role, content):
    return {"role": role, "content": content}


SYSTEM, USER = says("system", " Be brief.\n"), says("user", "Is it cold in Oslo?")
RESULT = says("tool", '{"degrees": -3}')
CHATS = [([USER], []), ([SYSTEM, says("user", f" {TEXT}\n"), says("assistant", "Yes."), USER], [])]
WITH_TOOLS = [
    ([USER], TOOLS),
    ([SYSTEM, USER, call_message("", [CALL]), RESULT], TOOLS),
    ([USER, call_message("One moment.", [CLOCK]), RESULT, says("assistant", "Yes."), USER], TOOLS),
]
PARALLEL = ([USER, call_message("", [CALL, CLOCK]), RESULT, says("tool", "9:00")], TOOLS)


def train(core, **options):
    corpus = [TEXT, TEXT.lower(), json.dumps(TOOLS), USER["content"], "system user assistant"]
    trainer = trainers.BpeTrainer(vocab_size=440, show_progress=False, **options)
    core.train_from_iterator(corpus, trainer)
    return core


def byte_level(pattern, special, added=()):
    core = Tokenizer(models.BPE(ignore_merges=pattern in (vocabulary.LLAMA3, vocabulary.TEKKEN)))
    split = pre_tokenizers.Split(Regex(pattern), "isolated") if pattern else None
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [
            split or pre_tokenizers.Digits(individual_digits=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern),
        ]
    )
    core.decoder = decoders.ByteLevel()
    train(core, initial_alphabet=pre_tokenizers.ByteLevel.alphabet()).add_special_tokens(special)
    core.add_tokens(list(added))
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token=special[0], eos_token=special[1]
    )


def sentencepiece(kind, special):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    # Left to choose the commonest letters, the trainer breaks ties differently in each process.
    letters = list(string.ascii_letters + '▁.,:"{}')
    learned = train(core, initial_alphabet=letters, limit_alphabet=len(letters)).get_vocab()
    pieces = [
        *special,
        *(f"<0x{i:02X}>" for i in range(256)),
        "▁▁",
        *sorted(learned, key=learned.get),
    ]
    vocab = {piece: i for i, piece in enumerate(pieces)}
    tokenizer = kind(vocab=vocab, merges=generate_merges(vocab, None))
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.add_tokens(["<b>", *["▁▁"] * (kind is GemmaTokenizer)])
    return tokenizer


CHATML = ["<|im_start|>", "<|im_end|>"]
HEADERS = ["<|begin_of_text|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"]
TURNS = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<start_of_turn>", "<end_of_turn>"]
TOKENIZERS = {
    "smollm": lambda: byte_level(None, CHATML),
    "qwen": lambda: byte_level(vocabulary.QWEN2, CHATML, ["<tool_call>", "</tool_call>"]),
    "llama3": lambda: byte_level(vocabulary.LLAMA3, HEADERS),
    "tekken": lambda: byte_level(vocabulary.TEKKEN, ["<s>", "</s>", "[INST]", "[/INST]"]),
    "llama2": lambda: sentencepiece(LlamaTokenizer, ["<unk>", "<s>", "</s>"]),
    "gemma": lambda: sentencepiece(GemmaTokenizer, TURNS),
}


def rope(kind, **options):
    return {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0} | options


SIZES = {"vocab_size": 704, "hidden_size": 64, "intermediate_size": 64, "head_dim": 32}
SIZES |= {"max_position_embeddings": 2048, "initializer_range": 0.15}
SCALED = {"original_max_position_embeddings": 512}
LLAMA3 = rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SCALED)
FULL = {"layer_types": ["full_attention"] * 2, "head_dim": 16}
GEMMA3 = {
    "query_pre_attn_scalar": 32,
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
    "rope_parameters": {
        "full_attention": rope("linear"),
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}
# The family, its tokenizer, its template among those that TRL ships, and changes to its config.
MODELS = {
    "smollm": (
        "llama",
        "smollm",
        "smollm2",
        {"attention_bias": True, "mlp_bias": True, "head_dim": 16},
    ),
    "llama2": ("llama", "llama2", None, {"rope_parameters": rope("linear")}),
    "llama3": ("llama", "llama3", "llama3_2", {"rope_parameters": LLAMA3}),
    "mistral": ("mistral", "llama2", "mistral", {"sliding_window": 1536}),
    "nemo": ("mistral", "tekken", "mistral_v3", {"sliding_window": None}),
    "qwen2": ("qwen2", "qwen", "qwen2_5", FULL | {"rope_parameters": rope("yarn", **SCALED)}),
    "qwen3": ("qwen3", "qwen", "qwen3", {}),
    "gemma": ("gemma", "gemma", "gemma", {}),
    "gemma2": ("gemma2", "gemma", "gemma", {"query_pre_attn_scalar": 32}),
    "gemma3_text": ("gemma3_text", "gemma", "gemma3", GEMMA3 | {"tie_word_embeddings": False}),
    "gemma3": ("gemma3", "gemma", "gemma3", GEMMA3),
}


def shipped(name):
    return (Path(find_spec("trl").origin).parent / f"chat_templates/{name}.jinja").read_text(
        "utf-8"
    )


def save(folder, name, template=None, **changes):
    family, kind, template_name, own = MODELS[name]
    changes = SIZES | own | changes
    tokenizer = TOKENIZERS[kind]()
    changes |= {"eos_token_id": tokenizer.eos_token_id}
    if family == "gemma3":
        changes = {"text_config": tiny_models.SHARING[family]["text_config"] | changes}
    model = AutoModelForCausalLM.from_pretrained(support.save_tiny(folder, family, **changes))
    for key, weight in model.named_parameters():
        weight.data += 0.2 * torch.randn_like(weight) * ("norm" in key)
    head = model.get_output_embeddings().weight.data
    for token in range(len(head)):  # so that it replies in letters, not in broken UTF-8
        head[token] *= (
            1 if re.fullmatch("[a-zA-Z]+", tokenizer.convert_ids_to_tokens(token) or "") else 0.1
        )
    shutil.rmtree(folder)
    model.save_pretrained(folder)
    tokenizer.chat_template = template or (template_name and shipped(template_name))
    tokenizer.save_pretrained(folder)
    return folder


class Exported:
    """A GGUF export, and the plain pass of the model that it was made from."""

    def __init__(self, model, out, **options):
        self.source = resolve_model(model)
        self.folder = sl.export(model=model, out=out, format="gguf", **options)
        self.chat = load_chat_format(self.source, ModelConfig(), uses_tools=True)[0]

    @functools.cached_property
    def model(self):
        base = AutoModelForCausalLM.from_pretrained(
            self.source.root.folder, dtype=torch.float32, attn_implementation="eager"
        )
        return (
            peft.PeftModel.from_pretrained(base, self.source.folder) if self.source.base else base
        )

    @torch.no_grad()
    def logprobs(self, prompt, reply):
        """Those of every token at each position of the reply."""
        logits = self.model(input_ids=torch.tensor([prompt + reply])).logits
        return logits[0, len(prompt) - 1 : -1].log_softmax(-1)

    def greedy(self, prompt, tokens):
        options = {
            "max_new_tokens": tokens,
            "eos_token_id": list(self.chat.stop),
            "do_sample": False,
        }
        ids = torch.tensor([prompt])
        reply = self.model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)
        return reply[0, len(prompt) :].tolist()

    def reply(self, messages, tools, tokens):
        prompt = self.chat.prompt(messages, tools)
        return self.chat.parse(prompt, self.greedy(prompt, tokens), tools)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @functools.cache
    def make(name, **changes):
        folder = tmp_path_factory.mktemp(name)
        return Exported(save(folder / "model", name, **changes), folder / "out")

    return make


def read(folder):
    reader = gguf.GGUFReader(folder / "model.gguf")
    fields = {name: field.contents() for name, field in reader.fields.items()}
    return fields, {tensor.name: tensor for tensor in reader.tensors}


@pytest.mark.parametrize(
    ("options", "kind", "close"),
    [({}, "F32", 0), ({"dtype": "bfloat16"}, "BF16", 4e-3), ({"quantize": "Q8_0"}, "Q8_0", 4e-3)],
)
def test_matrices_have_the_precision_that_was_asked_for(tmp_path, options, kind, close):
    model = Exported(save(tmp_path / "model", "qwen3"), tmp_path / "out", **options)
    _, tensors = read(model.folder)
    stored = tensors["blk.1.ffn_up.weight"]
    assert stored.tensor_type.name == kind
    assert tensors["output_norm.weight"].tensor_type.name == "F32"
    assert "output.weight" not in tensors  # it is tied
    weight = torch.tensor(gguf.dequantize(stored.data, stored.tensor_type))
    torch.testing.assert_close(
        weight, model.model.model.layers[1].mlp.up_proj.weight, atol=close, rtol=0
    )


def test_both_files_have_the_settings_that_a_version_was_tested_with(tmp_path):
    model, registry = save(tmp_path / "model", "qwen3"), tmp_path / "registry"
    sl.promote(model=model, name="shop", force=True, registry=registry)
    with Registry(registry).edit("shop") as entry:
        entry.versions[0].sampling = {"temperature": 0.5, "max_new_tokens": 3}
        entry.versions[0].sampling["template_args"] = {"enable_thinking": False}
    out = sl.export(model="shop@prod", out=tmp_path / "out", format="gguf", registry=registry)
    text, fields = (out / "Modelfile").read_text(), read(out)[0]
    for setting in ("temperature 0.5", "num_predict 3", "num_ctx 2048", 'stop "<|im_end|>"'):
        assert f"PARAMETER {setting}\n" in text
    assert r"assistant\n<think>\n\n</think>" in text
    assert fields["general.sampling.temp"] == 0.5
    assert "is defined else False" in fields["tokenizer.chat_template"]


def test_the_context_ends_where_llama_cpp_would_ignore_the_sliding_window(exported):
    assert read(exported("mistral").folder)[0]["llama.context_length"] == 1536


@pytest.fixture
def no_loading(monkeypatch):
    monkeypatch.setattr("stemloop.release.merge.load_merged", lambda *_: pytest.fail("it loaded"))


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("gpt2", {}, "gpt2 model"),
        ("llama", {"hidden_act": "relu"}, "activation"),
        ("qwen2", {"head_dim": 16}, "head_dim"),
        ("gemma", {"tie_word_embeddings": False}, "untied"),
        ("gemma2", {}, "query_pre_attn_scalar"),
        ("gemma3_text", {}, "layer_types"),
    ],
)
def test_what_llama_cpp_would_run_differently_is_refused_early(
    tiny, tmp_path, no_loading, family, changes, cause
):
    with pytest.raises(sl.InputError, match=f"{cause}.*convert_hf_to_gguf.py"):
        sl.export(model=tiny(family, **changes), out=tmp_path / "out", format="gguf")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("part", "value", "cause"),
    [
        ("normalizer", normalizers.Lowercase(), "normalises"),
        ("pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True), "pre-tokenizer"),
    ],
)
def test_so_is_such_a_tokenizer(tmp_path, no_loading, part, value, cause):
    model, tokenizer = support.save_tiny(tmp_path / "model", "llama"), support.byte_tokenizer()
    setattr(tokenizer.backend_tokenizer, part, value)
    tokenizer.save_pretrained(model)
    with pytest.raises(sl.InputError, match=cause):
        sl.export(model=model, out=tmp_path / "out", format="gguf")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"quantize": "q4_k_m"}, "llama-quantize on the PATH"),
        ({"quantize": "q4km"}, "did you mean 'q4_k_m'"),
        ({"quantize": "q8_0", "format": "mlflow"}, "needs --format gguf"),
        ({"quantize": "q8_0", "dtype": "float16"}, "only one"),
    ],
)
def test_so_are_bad_options(tiny, tmp_path, no_loading, monkeypatch, options, cause):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(sl.InputError, match=cause):
        sl.export(model=tiny(), out=tmp_path / "out", **{"format": "gguf"} | options)


def test_an_adapter_that_unties_gemmas_head_is_refused(tmp_path):
    base = AutoModelForCausalLM.from_pretrained(str(save(tmp_path / "model", "gemma")))
    settings = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    peft.get_peft_model(base, settings).save_pretrained(tmp_path / "adapter")
    with pytest.raises(sl.InputError, match="untied"):
        sl.export(model=tmp_path / "adapter", out=tmp_path / "out", format="gguf")


@pytest.mark.parametrize(
    "turn", ["{{ loop.index }} {{ m.content }}", "{{ m.content }} {{ m.content }}"]
)
def test_a_template_that_ollama_cannot_follow_gets_no_modelfile(tmp_path, caplog, turn):
    model = save(tmp_path / "model", "smollm", f"{{% for m in messages %}}{turn}{{% endfor %}}")
    out = sl.export(model=model, out=tmp_path / "out", format="gguf")
    assert [file.name for file in out.iterdir()] == ["model.gguf"]
    assert "no Modelfile" in caplog.text


def program(name):
    return shutil.which(name, path=PROGRAMS) or support.missing(f"{name} is not installed")


@contextmanager
def serving(command, port, ready, **options):
    """A function that posts to the server, and the server's URL."""
    url = f"http://127.0.0.1:{port}"
    with (
        support.running(command, url + ready, **options),
        httpx2.Client(base_url=url, trust_env=False, timeout=60) as client,
    ):

        def post(path, **body):
            answer = client.post(path, json=body)
            assert answer.is_success, answer.text
            return answer.json()

        yield post, url


def llama_server(folder):
    port = support.free_port()
    options = f"--host 127.0.0.1 --port {port} --offline -t 1 -np 1 -c 2048 --no-warmup"
    exact = "-ctk f32 -ctv f32 -fa off"
    command = [program("llama-server"), "-m", folder / "model.gguf", *f"{options} {exact}".split()]
    return serving(command, port, "/health")


def for_openai(messages):
    """With the ids, and the arguments as text, that an OpenAI client sends."""
    sent = json.loads(json.dumps(messages))
    for call in (call for message in sent for call in message.get("tool_calls", [])):
        call["id"], call["function"]["arguments"] = (
            "call0",
            json.dumps(call["function"]["arguments"]),
        )
    return sent


def assert_same_reply(model, messages, text, drawn):
    """The request set no temperature or penalty, so this also tests the exported defaults."""
    prompt = model.chat.prompt(messages, [])
    reply = model.greedy(prompt, 6)
    best, second = model.logprobs(prompt, reply).topk(2).values.T.tolist()
    found = [token["logprob"] for token in drawn]
    if text != model.chat.decode(reply):  # the servers' 16-bit KV cache may tip a near tie
        at = next(i for i in range(6) if not text.startswith(model.chat.decode(reply[: i + 1])))
        assert best[at] - second[at] < 0.03
        found, best = found[: at + 1], best[: at + 1]
    assert found == pytest.approx(best, abs=0.03)


@pytest.mark.service
@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_has_our_tokens_and_logprobs(exported, name):
    model = exported(name)
    with llama_server(model.folder) as (post, _):
        for messages, tools in [*CHATS, *WITH_TOOLS, *[PARALLEL] * model.chat.parallel_calls]:
            text = post("/apply-template", messages=for_openai(messages), tools=tools)["prompt"]
            assert text.lstrip() == model.chat.text(messages, tools).lstrip()
            prompt = post("/tokenize", content=text, add_special=True)["tokens"]
            assert prompt == model.chat.prompt(messages, tools)
        for messages, _ in CHATS:
            body = {"messages": messages, "max_tokens": 6, "logprobs": True}
            choice = post("/v1/chat/completions", **body)["choices"][0]
            drawn = choice["logprobs"]["content"]
            assert_same_reply(model, messages, choice["message"]["content"], drawn)


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """Creates a model from an export, and gives a function that chats with it."""
    port, command = support.free_port(), program("ollama")
    variables = {"HOME": str(tmp_path_factory.mktemp("ollama")), "PATH": PROGRAMS}
    variables |= {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    with serving([command, "serve"], port, "/api/version", env=variables) as (post, _):

        def create(folder):
            name = folder.parent.name
            subprocess.run(
                [command, "create", name, "-f", folder / "Modelfile"], env=variables, check=True
            )

            def chat(messages, tools, tokens=1, **more):
                body = {"messages": messages, "tools": tools, "stream": False} | more
                options = {"num_predict": tokens, "num_thread": 1}
                return post("/api/chat", model=name, options=options, **body)

            return chat

        yield create


def ollama_prompt(chat, messages, tools):
    return chat(messages, tools, _debug_render_only=True)["_debug_info"]["rendered_template"]


@pytest.mark.service
@pytest.mark.parametrize("name", MODELS)
def test_ollama_has_our_prompts_and_logprobs(exported, ollama, name):
    # Ollama's Gemma 3 sees one token more than its window, so these prompts stay within it.
    model = exported(name, **{"sliding_window": 1024} if name.startswith("gemma3") else {})
    chat = ollama(model.folder)
    for messages, tools in [*CHATS, *WITH_TOOLS, *[PARALLEL] * model.chat.parallel_calls]:
        text = ollama_prompt(chat, messages, tools)
        assert text.removeprefix(" " * (name == "llama2")) == model.chat.text(messages, tools)
    for messages, _ in CHATS:
        answer = chat(messages, [], 6, logprobs=True)
        assert answer["prompt_eval_count"] == len(model.chat.prompt(messages, []))
        assert_same_reply(model, messages, answer["message"]["content"], answer["logprobs"])


@pytest.mark.service
@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("qwen3", lambda: fallback.with_defaults(shipped("qwen3"), {"enable_thinking": False})),
        ("llama3", lambda: shipped("llama3_1")),  # it has a fixed date
        ("qwen3", lambda: fallback.with_reply_end(shipped("qwen3"), "assistant", CHATML[1], "<b>")),
    ],
    ids=["template_args", "date", "reply_end"],
)
def test_the_servers_keep_a_templates_own_settings(tmp_path, ollama, name, template):
    model = Exported(save(tmp_path / "model", name, template()), tmp_path / "out")
    (messages, _), chat = CHATS[1], ollama(model.folder)
    with llama_server(model.folder) as (post, _):
        assert post("/apply-template", messages=messages)["prompt"] == model.chat.text(messages, [])
        answer = post("/v1/chat/completions", messages=messages, max_tokens=6)
    assert answer["choices"][0]["message"]["content"] == model.reply(messages, [], 6).content
    assert ollama_prompt(chat, messages, []) == model.chat.text(messages, [])


@pytest.mark.service
def test_ollama_refuses_what_the_model_has_no_prompt_for(tmp_path, ollama, caplog):
    model = Exported(save(tmp_path / "model", "qwen3", shipped("qwen3_coder")), tmp_path / "out")
    assert "it will refuse tools" in caplog.text
    chat = ollama(model.folder)
    assert ollama_prompt(chat, [says("developer", SYSTEM["content"]), USER], []) == model.chat.text(
        [SYSTEM, USER], []
    )
    with pytest.raises(AssertionError, match="does not support tools"):
        chat([USER], TOOLS)
    with pytest.raises(AssertionError, match="unexpected role"):
        chat([says("critic", "No."), USER], [])


def weather(*cities):
    return [{"name": "weather", "arguments": {"city": city}} for city in cities]


LESSONS = {
    "Is it cold in Lima?": call_message("", weather("Lima")),
    "Compare Oslo and Cairo.": call_message("", weather("Oslo", "Cairo")),
    "Check Perth, please.": call_message("One moment.", weather("Perth")),
}


@pytest.fixture(scope="module")
def trained(smol, tmp_path_factory):
    """SmolLM2 with an adapter that calls a tool, in the format that Stemloop adds to it."""
    folder = tmp_path_factory.mktemp("trained")
    rows = [{"messages": [says("user", q), a], "tools": SHORT} for q, a in LESSONS.items()]
    data = support.write_jsonl(folder / "calls.jsonl", rows)
    options = {"epochs": 10, "batch_size": 3, "lr": 1e-3, "backend.dtype": "float32"}
    return Exported(
        sl.sft(model=smol, data=data, out=folder / "run", **options).path, folder / "out"
    )


REAL = [
    ([SYSTEM, says("user", "Name  3 colours, in 1234 words or fewer.")], []),
    *(([says("user", question)], SHORT) for question in LESSONS),
    (
        [
            SYSTEM,
            USER,
            call_message("", weather("Oslo")),
            RESULT,
        ],
        SHORT,
    ),
]


def limit(tools):
    return 56 if tools else 16


def assert_same_message(message, wanted):
    calls = [call["function"] for call in message.get("tool_calls") or []]
    calls = [{"name": c["name"], "arguments": parse_arguments(c["arguments"])} for c in calls]
    assert ((message["content"] or "").rstrip(), calls) == (wanted.content.rstrip(), wanted.calls)


def parse_arguments(value):
    return json.loads(value) if isinstance(value, str) else value


@pytest.mark.service
def test_a_trained_model_replies_and_calls_tools_as_it_does_here(trained, ollama):
    wanted = [trained.reply(messages, tools, limit(tools)) for messages, tools in REAL]
    assert [call_message(r.content, r.calls) for r in wanted[1:4]] == list(LESSONS.values())
    with llama_server(trained.folder) as (post, _):
        assert post("/tokenize", content=TEXT)["tokens"] == trained.chat.encode(TEXT)
        for (messages, tools), reply in zip(REAL, wanted, strict=True):
            body = {"messages": for_openai(messages), "tools": tools, "max_tokens": limit(tools)}
            assert_same_message(
                post("/v1/chat/completions", **body)["choices"][0]["message"], reply
            )
    chat = ollama(trained.folder)
    for (messages, tools), reply in zip(REAL, wanted, strict=True):
        answer = chat(messages, tools, limit(tools))
        assert answer["prompt_eval_count"] == len(trained.chat.prompt(messages, tools))
        assert_same_message(answer["message"], reply)


@pytest.mark.service
@pytest.mark.parametrize(("quantize", "kind"), [("q8_0", "Q8_0"), ("q4_k_m", "Q4_K")])
def test_a_quantised_file_can_be_evaluated_and_gated(tmp_path, monkeypatch, quantize, kind):
    monkeypatch.setenv("PATH", str(Path(program("llama-quantize")).parent))
    model = save(tmp_path / "model", "qwen3", hidden_size=256, intermediate_size=256)
    out = sl.export(model=model, out=tmp_path / "out", format="gguf", quantize=quantize)
    assert sorted(file.name for file in out.iterdir()) == ["Modelfile", "model.gguf"]
    assert read(out)[1]["blk.0.ffn_up.weight"].tensor_type.name == kind
    (env := tmp_path / "env.py").write_text(
        "def reward(task, trace):\n    return float(trace.reply.isalpha())\n"
    )
    data = support.write_jsonl(
        tmp_path / "tasks.jsonl", [{"prompt": f"say {i}"} for i in range(30)]
    )
    job = {"env": f"{env}:reward", "data": data, "max_new_tokens": 3}
    sl.evaluate(model=model, out=tmp_path / "exact", **job)
    with llama_server(out) as (_, url):
        sl.evaluate(model=f"{url}/v1", out=tmp_path / "quantised", **job)
    verdict = sl.gate(candidate=tmp_path / "quantised", baseline=tmp_path / "exact", min_gain=-0.3)
    assert verdict["verdict"] == "pass" and verdict["candidate"]["mean"] > 0.9
