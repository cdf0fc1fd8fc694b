"""The manual stays short, and its links and command lines stay valid."""

import re

import pytest
import typer
from support import ROOT, code_blocks, shell_commands

from stemloop.cli.main import app

MANUAL = sorted(p for p in ROOT.glob("docs/**/*.md") if p.parent.name != "reference")
each_page = pytest.mark.parametrize("page", [ROOT / "README.md", *MANUAL], ids=lambda p: p.name)


def test_the_manual_has_at_most_16_pages_and_28000_words():
    assert 0 < len(MANUAL) <= 16
    assert sum(len(page.read_text("utf-8").split()) for page in MANUAL) <= 28_000


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append((path, anchor))
    assert broken == []


def unknown_flags(arguments):
    command = typer.main.get_command(app)
    for word in arguments:
        command = getattr(command, "commands", {}).get(word, command)
    assert command.name in arguments, f"no such command: {arguments}"
    known = {flag for param in command.params for flag in (*param.opts, *param.secondary_opts)}
    return [word for word in arguments if word.startswith("--") and word not in known]


@each_page
def test_command_lines_use_real_commands_and_flags(page):
    lines = [words for _, block in code_blocks(page, "bash") for words in shell_commands(block)]
    ours = [words[words.index("stemloop") + 1 :] for words in lines if "stemloop" in words]
    assert [flag for arguments in ours for flag in unknown_flags(arguments)] == []


def test_a_wrong_flag_would_be_caught():
    assert unknown_flags(["jobs", "fetch", "--follow", "--folow"]) == ["--folow"]
