"""The generated reference matches the code."""

import runpy

from support import ROOT

import stemloop as sl


def test_the_options_page_is_current():
    page = runpy.run_path(str(ROOT / "docs/make_options.py"))["page"]()
    assert (ROOT / "docs/options.md").read_text("utf-8") == page, "run make docs"


def test_every_public_name_loads():
    assert all(callable(getattr(sl, name)) for name in sl.__all__)
