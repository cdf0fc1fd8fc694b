import pytest

from stemloop.config_loader import load_config
from stemloop.errors import InputError
from stemloop.formats.yaml_config import parse_assignment
from stemloop.launchers.config import DeployConfig
from stemloop.train.config import GrpoConfig
from stemloop.utils.secrets import redact


def load(tmp_path, text, **options):
    (tmp_path / "c.yaml").write_bytes(f"\ufeffmodel: m\r\nout: o\r\n{text}".encode())
    return load_config(GrpoConfig, tmp_path / "c.yaml", options)


def test_exponents_are_numbers(tmp_path):
    config = load(tmp_path, "lr: 1e-5\nenv_args: {scale: 2E3, name: '1e3'}")
    assert (config.lr, config.env_args) == (1e-5, {"scale": 2000.0, "name": "1e3"})


def test_options_override_the_file_key_by_key(tmp_path):
    text = "steps: 5\nalgo: {preset: dapo, clip_high: 0.5}\nlora:\n"
    config = load(tmp_path, text, steps=7, **{"algo.refill": 1})
    assert (config.steps, config.lora.rank) == (7, 16)
    assert (config.algo.clip_high, config.algo.refill, config.algo.mask_truncated) == (0.5, 1, True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("group_sise: 4", "line 3: unknown option 'group_sise'; did you mean 'group_size'"),
        ("lora:\n  rnak: 4", "line 4: .*did you mean 'lora.rank'"),
        ("optim:\n  lr: 0.1", "line 4: .*did you mean 'lr'"),
        ("kl: 0.1", "did you mean 'algo.kl'"),
        ("learning_rate: 0.1", "did you mean 'lr'"),
        ("bf16: true\nbeta: 0.1", "line 4: .*did you mean 'algo.kl'. See stemloop convert"),
        ("top_p: 0.9", "bias the gradient"),
        ("steps: many", "line 3: steps: should be a valid integer"),
        ("steps: yes", "line 3: steps: should be a number"),
        ("lr: .nan", "line 3: lr"),
        ("group_size: 1", "line 3: group_size"),
        ("algo: dapo", "line 3: algo is a section"),
        ("algo: {preset: dapoo}", "'dapo'"),
        ("steps: 1\nsteps: 2", "line 4: steps is set twice"),
        ("steps: [1", "line 3: not valid YAML"),
        ("steps: !!python/object/apply:os.getcwd []", "line 3: not valid YAML"),
        ("a: &a [*a]", "more than 10000 values"),
        ("holdout: 0.1\neval_data: x", "not both"),
    ],
)
def test_a_bad_config_is_explained(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "value"),
    [("a=1e-3", 0.001), ("a=false", False), ("a=[x, y]", ["x", "y"]), ("a=Say: x=1", "Say: x=1")],
)
def test_assignments(text, value):
    assert parse_assignment(text) == ("a", value)


@pytest.mark.parametrize("text", ["End with #### and a number", "12:30", "007", "two\nlines", "[x"])
def test_text_stays_as_it_was_typed(text):
    assert parse_assignment(f"a={text}") == ("a", text)


def test_a_new_preset_replaces_the_values_that_the_old_one_implied(tmp_path):
    stored = "algo: {preset: default, objective: ppo, kl: 0.1}"
    algo = load(tmp_path, stored, algo={"preset": "gspo"}).algo
    assert (algo.objective, algo.kl) == ("gspo", 0.1)


def test_a_hidden_secret_must_be_given_again(tmp_path):
    stored = f"env_args: {redact({'api_key': 'abc', 'label_key': 'gold'})}"
    with pytest.raises(InputError, match="api_key is a secret"):
        load(tmp_path, stored)
    config = load(tmp_path, stored, env_args={"api_key": "abc"})
    assert config.env_args == {"api_key": "abc", "label_key": "gold"}


def test_an_authorization_header_is_a_secret():
    assert "abc" not in str(redact({"request": {"headers": {"Authorization": "Bearer abc"}}}))


def test_an_entry_joins_a_map_inside_a_section(tmp_path):
    (tmp_path / "c.yaml").write_text("model: m\njob: {variables: {A: a, B: b}}")
    job = load_config(DeployConfig, tmp_path / "c.yaml", {"job.variables.B": "c"}).job
    assert job.variables == {"A": "a", "B": "c"}
