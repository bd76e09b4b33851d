"""server.py reads from top to bottom, and needs nothing but Python."""

import ast
import importlib.util
import re
import shutil
import subprocess
import sys
import sysconfig
from bisect import bisect
from pathlib import Path

import pytest
from support import launcher

from test_client import SERVER, host_env

SOURCE = SERVER.read_text(encoding="utf-8")
SECTIONS = [
    "base",
    "text",
    "markdown",
    "inline",
    "disk",
    "kinds",
    "library",
    "rasters",
    "png",
    "other pictures",
    "jpeg",
    "smaller jpeg",
    "previews",
    "desktop",
    "downloads",
    "terms",
    "postings",
    "ranking",
    "passages",
]
SECTIONS += ["index", "memory", "toolkit"]
SECTIONS += ["tools", "protocol", "setup", "cli"]
PLATFORM_MODULES = {"msvcrt", "fcntl", "pwd", "termios", "tty", "readline"}


def banners(source):
    lines = enumerate(source.split("\n"), 1)
    return {number: found[1] for number, line in lines if (found := re.match(r"# ==== ([\w ]+) =", line))}


def stored_names(node):
    for child in ast.walk(node):
        if isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store):
            yield child.id
        elif isinstance(child, ast.arg):
            yield child.arg


def forward_uses(source):
    """The names that are used in a section above the one that defines them."""
    starts, body = list(banners(source)), ast.parse(source).body
    homes = {}
    for node in body:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            homes[node.name] = bisect(starts, node.lineno)
        elif isinstance(node, (ast.Assign, ast.AnnAssign)):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            homes.update((name, bisect(starts, node.lineno)) for target in targets for name in stored_names(target))
    scopes = [
        scope for node in body for scope in (node.body + node.bases if isinstance(node, ast.ClassDef) else [node])
    ]
    found = set()
    for scope in scopes:
        used = {child.id for child in ast.walk(scope) if isinstance(child, ast.Name)} - set(stored_names(scope))
        found |= {name for name in used if homes.get(name, 0) > bisect(starts, scope.lineno)}
    return found


def is_standard(module):
    if module in sys.builtin_module_names or module in PLATFORM_MODULES:
        return True
    if hasattr(sys, "stdlib_module_names"):
        return module in sys.stdlib_module_names
    origin = Path(importlib.util.find_spec(module).origin)
    return "site-packages" not in origin.parts and Path(sysconfig.get_config_var("installed_base")) in origin.parents


def test_the_sections_stand_in_the_order_that_the_docstring_gives():
    assert list(banners(SOURCE).values()) == SECTIONS
    assert ", ".join(SECTIONS) in " ".join(ast.get_docstring(ast.parse(SOURCE)).split())


def test_no_section_uses_a_later_one():
    assert forward_uses(SOURCE) == set()
    assert forward_uses(SOURCE.replace("def unquoted(", "def early():\n    return Library\ndef unquoted(")) == {
        "Library"
    }


def test_only_the_standard_library_is_imported():
    nodes = list(ast.walk(ast.parse(SOURCE)))
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert [module for module in modules if not is_standard(module.partition(".")[0])] == []
    assert not is_standard("pytest")


def test_every_function_fits_on_a_screen():
    functions = [node for node in ast.walk(ast.parse(SOURCE)) if isinstance(node, ast.FunctionDef)]
    assert [node.name for node in functions if node.end_lineno - node.lineno >= 60] == []


def test_the_file_alone_passes_its_selftest_and_makes_no_folder(tmp_path, home):
    copy = shutil.copy(SERVER, tmp_path / "alone.py")
    command = [sys.executable, "-S", "-W", "error", str(copy), "--selftest"]
    done = subprocess.run(command, env=host_env(home, tmp_path / "absent"), capture_output=True, encoding="utf-8")
    assert (done.returncode, done.stderr) == (0, "")
    assert "FAIL" not in done.stdout and "ok   memory_audit" in done.stdout
    assert not (tmp_path / "absent").exists()


def test_the_selftest_fails_when_a_tool_does(cli):
    done = cli("--selftest", patch="server.Memory.ledger = lambda self: []")
    assert done.returncode == 1 and "FAIL memory_ledger" in done.stdout


@pytest.mark.parametrize("patch", ["server.renamed = 1", "server.Job.renamed = 1", "def f():\n    server.renamed()"])
def test_a_patch_that_names_something_missing_fails(patch):
    with pytest.raises(AssertionError, match="renamed, which does not exist"):
        launcher(patch)
