"""The manual's lists are those of the code, its examples run, and its links lead somewhere."""

import functools
import re
import runpy
import shlex

import kiln
import list_operators
import pytest
from forking import run_forked
from harness import Machine, randn
from kiln._base import options

DOCS = list_operators.PAGE.parent
PAGES = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]


def examples_of(page):
    """Its Python blocks and its `kiln` commands, as one program."""
    parts = []
    for language, block in re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.M | re.S):
        commands = re.findall(r"^kiln (.*)", block, re.M)
        parts += [block] if language == "python" else []
        parts += [f"assert not main({shlex.split(words, comments=True)})" for words in commands]
    return "\n".join(parts)


@pytest.mark.parametrize("page", list(filter(examples_of, PAGES)), ids=lambda page: page.stem)
def test_examples_run(page, tmp_path):
    start = f"import os\nfrom kiln.__main__ import main\nos.chdir({str(tmp_path)!r})\n"
    (script := tmp_path / "examples_of_the_page.py").write_text(start + examples_of(page))
    run = functools.partial(runpy.run_path, run_name="__main__")
    done = run_forked(run, str(script), KILN_CACHE_DIR=str(tmp_path / "cache"))
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_the_reference_has_every_public_name():
    header = (DOCS.parent / "include/kiln/kiln.h").read_text()
    names = [f"kiln.{name}" for name in kiln.__all__] + re.findall(r"\b(kiln_\w+)\(", header)
    page = (DOCS / "reference.md").read_text()
    assert not [name for name in names if name not in page]


def test_list_of_operators_is_current():
    assert list_operators.PAGE.read_text() == list_operators.render()


def test_every_mode_and_option_is_listed():
    page = list_operators.PAGE.with_name("options.md").read_text()
    assert not [
        name
        for name in (*options.MODES, *options.HONOURED, *options.ACCEPTED)
        if f"`{name}`" not in page
    ]


@pytest.mark.parametrize(
    "settings",
    [
        *({"mode": mode} for mode in options.MODES),
        {"options": dict.fromkeys([*options.HONOURED, *options.ACCEPTED], True)},
    ],
)
def test_every_mode_and_option_is_taken(settings):
    x = randn(3)
    assert Machine("cpu").compile(lambda y: y * 2, **settings)(x).equal(x * 2)
