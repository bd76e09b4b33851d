"""Helpers that several test files share."""

import os
import sys
import textwrap

import pytest

from test_client import SERVER

PROJECT = SERVER.parent
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files or processes")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def launcher(patch=""):
    """The command for the server. `patch` is Python that runs inside it first, to inject a fault or a stand-in."""
    if not patch:
        return [sys.executable, str(SERVER)]
    opening = f"import errno, os, sys, time\nsys.path.insert(0, {str(PROJECT)!r})\nimport server\n"
    return [sys.executable, "-c", f"{opening}{textwrap.dedent(patch)}\nsys.exit(server.main())"]


def write(folder, files):
    """Make files from {relative path: text or bytes}, exactly as given."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)


def snapshot(folder):
    """The bytes of every regular file below a folder, by relative path."""
    files = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
