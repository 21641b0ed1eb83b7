"""Runs the examples in the README and the docs.

A page's `python` blocks are one script, and each `dsgdam` command of its `sh` blocks is run.
A block after `<!-- file: NAME -->` is written to that file first. Other fences are not run.
"""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cli import run_cli

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("apps/*/README.md")]
BLOCK = re.compile(r"^(?:<!-- file: (\S+) -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def parametrize_pages(pattern):
    pages = sorted(page for page in PAGES if re.search(pattern, page.read_text()))
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def format_anchor(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


@parametrize_pages(pattern="```(python|sh)\n")
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for directory in ("topologies", "experiments", "deploy", "apps"):
        Path(directory).symlink_to(ROOT / directory)
    script, commands = "", []
    for file, language, text in BLOCK.findall(page.read_text()):
        if file:
            Path(file).parent.mkdir(parents=True, exist_ok=True)
            Path(file).write_text(text)
        elif language == "python":
            script += text
        elif language == "sh":
            commands += re.findall(r"^dsgdam ([^>|\n]*)", text.replace("\\\n", ""), re.MULTILINE)

    assert script or commands
    if script:
        Path("example.py").write_text(script)
        subprocess.run([sys.executable, "example.py"], check=True)
    for command in commands:
        result = run_cli(*shlex.split(command, comments=True))
        assert result.exit_code == 0, f"dsgdam {command}\n{result.stderr}"


@parametrize_pages(pattern=r"\]\(")
def test_relative_links_resolve(page):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", BLOCK.sub("", page.read_text())):
        file, _, anchor = target.partition("#")
        path = page.parent / file if file else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in map(format_anchor, headings), target
