"""A report as one HTML file that needs nothing else."""

import json
import linecache
import os
import sys
from pathlib import Path
from typing import Any

from kiln._inspection import ceilings

_HERE = Path(__file__).parent
_CONTEXT_LINES = 2


def _source_lines(steps: list[dict[str, Any]]) -> dict[str, dict[int, str]]:
    ops = (op for step in steps for op in step["ops"])
    files: dict[str, dict[int, str]] = {}
    for file, line in sorted({(op["file"], op["line"]) for op in ops if op["file"]}):
        for number in range(max(line - _CONTEXT_LINES, 1), line + _CONTEXT_LINES + 1):
            if (text := linecache.getline(file, number)) or number == line:
                files.setdefault(file, {})[number] = text.rstrip()
    return files


def _short_name(file: str) -> str:
    """Without the folder that Python found it in."""
    roots = [os.path.join(os.path.abspath(root), "") for root in ("", *sys.path)]
    return min((file.removeprefix(root) for root in roots), key=len)


def save(report: dict[str, Any], summary: str, path: str | os.PathLike[str]) -> None:
    steps = [step for program in report["programs"] for step in program["steps"]]
    devices = {step["device"] for step in steps}
    files = _source_lines(steps)
    data = report | {
        "summary": summary,
        "files": files,
        "titles": {file: _short_name(file) for file in files},
        "ceilings": {device: ceilings.measure(device) for device in devices},
    }
    # With no "<" in it, no name or line of the user's can end the element.
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    style, script = ((_HERE / name).read_text("utf-8") for name in ("page.css", "page.js"))
    page = (_HERE / "page.html").read_text("utf-8").format(style=style, script=script, data=text)
    Path(path).write_text(page, "utf-8")
