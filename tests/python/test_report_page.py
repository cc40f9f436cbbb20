"""The report's page, in a real browser."""

import dataclasses
import html
import json
import re
import runpy
import shutil
import subprocess

import kiln
import pytest
from harness import randn

BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not BROWSER, reason="needs Chromium")

MARKUP = '</script><img src=x onerror=close()>*/"{x}é'
SOURCE = f"""import torch
class Inner(torch.nn.Module):
    def forward(self, x):
        return x.softmax(0)  # {MARKUP}
def function(x):
    return outer(x).logcumsumexp(1)
outer = torch.nn.Sequential()
outer.add_module({MARKUP!r}, Inner())
"""


def browse(report, folder, script):
    """Gives what `script` returns, once the page has loaded."""
    page = folder / "report.html"
    report.save(page)
    answer = f"document.body.dataset.answer = JSON.stringify((() => {{ {script} }})())"
    page.write_text(f"{page.read_text('utf-8')}<script>{answer}</script>", "utf-8")
    flags = ["--headless", "--no-sandbox", "--disable-background-networking", "--dump-dom"]
    command = [BROWSER, *flags, f"--user-data-dir={folder}/profile", page.as_uri()]
    shown = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()
    return json.loads(html.unescape(re.search(r'<body data-answer="([^"]*)"', shown)[1]))


@pytest.fixture
def report(tmp_path):
    (path := tmp_path / "<b>model.py").write_text(SOURCE, "utf-8")
    return kiln.explain(runpy.run_path(str(path))["function"])(randn(40, 40))


def test_a_line_leads_to_its_kernel_and_names_stay_text(report, tmp_path):
    script = """
        const text = (selector) => [...document.querySelectorAll(selector)].map(e => e.textContent);
        const all = text("#rows .step").length;
        document.querySelector(".used").click();
        const parts = ["#rows .step", ".line.chosen", "#code", "#ops", "img, b"];
        return [all, document.title, ...parts.map(text)];
    """
    count, title, [step], [line], [code], [ops], markup = browse(report, tmp_path, script)
    assert (count, title, markup) == (2, "Kiln: function", [])
    assert "kiln_reduce_softmax_" in step and "kiln_reduce_softmax_" in code
    assert MARKUP in line and MARKUP in ops and "img" not in code


def test_only_the_steps_in_sight_are_drawn(report, tmp_path):
    [program] = report.programs
    long = dataclasses.replace(program, steps=program.steps * 2500)
    script = """
        const pane = document.getElementById("steps");
        const first = document.querySelectorAll("#rows .step").length;
        pane.scrollTop = pane.scrollHeight;
        pane.onscroll();
        return [first, document.querySelector("#rows .step:last-child .number").textContent];
    """
    first, last = browse(dataclasses.replace(report, programs=[long]), tmp_path, script)
    assert 0 < first < 100 and last == "4999"
