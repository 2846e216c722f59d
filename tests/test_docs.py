"""Runs the Python in the README and the docs, and checks their commands and links."""

import re
import shlex
from pathlib import Path

import pytest
import typer
from global_state import restore_pyg_flags, restore_registry  # noqa: F401

from pyg_dense.cli import app
from pyg_dense.config.command import build_command
from pyg_dense.config.options import Options

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def extract_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if extract_code_blocks(page, "python")], ids=lambda page: page.name
)
@pytest.mark.usefixtures("restore_registry", "restore_pyg_flags")
def test_python_blocks_run(page, tmp_path, monkeypatch):
    if "onnx" in "".join(extract_code_blocks(page, "python")):
        pytest.importorskip("onnxscript", reason="needs the onnx extra")
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for block in extract_code_blocks(page, "python"):
        exec(block, namespace)
    assert len(namespace) > 1


def test_shell_commands_parse():
    text = "".join(block for page in PAGES for block in extract_code_blocks(page, "bash"))
    commands = re.findall(r"(?:pyg-dense|-m pyg_dense|python (examples/\S+))([^#&\n]*)", text)
    assert len(commands) > 10
    for example, rest in commands:
        arguments, program = shlex.split(rest), typer.Typer()
        if example:
            program.command()(build_command(print, Options, example))
        command = (
            typer.main.get_command(program)
            if example
            else typer.main.get_command(app).commands[arguments.pop(0)]
        )
        command.make_context("test", arguments)


def test_relative_links_resolve():
    for page in PAGES:
        for target, anchor in re.findall(
            r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
        ):
            linked = page.parent / target if target else page
            assert linked.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.M)
                assert anchor in [heading.lower().replace(" ", "-") for heading in headings], (
                    page.name,
                    anchor,
                )
