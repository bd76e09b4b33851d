#!/usr/bin/env python3
"""Run every check, in a virtual environment of its own with pinned tools. Further arguments go to pytest."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent
REQUIREMENTS = PROJECT / "tests" / "requirements.txt"


def run(*command: object, env: dict[str, str] | None = None) -> None:
    words = [str(word) for word in command]
    print("\n$ python", *words[1:], flush=True)
    if status := subprocess.run(words, cwd=PROJECT, env=env).returncode:
        sys.exit(status)


def prepared_python() -> Path:
    folder = PROJECT / f".venv-{sys.version_info.major}.{sys.version_info.minor}"
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    installed = folder / "requirements.txt"
    if not (python.exists() and installed.exists() and installed.read_bytes() == REQUIREMENTS.read_bytes()):
        venv.create(folder, clear=True, with_pip=True, symlinks=os.name != "nt")
        run(python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "-r", REQUIREMENTS)
        installed.write_bytes(REQUIREMENTS.read_bytes())
    return python


def main() -> None:
    python = prepared_python()
    run(python, "-m", "ruff", "check")
    run(python, "-m", "ruff", "format", "--check")
    for platform in ("linux", "darwin", "win32"):
        run(python, "-m", "mypy", "--strict", "--platform", platform, "server.py")
    run(python, "test_client.py")
    with tempfile.TemporaryDirectory() as home:
        env = {**os.environ, "HOME": home, "USERPROFILE": home, "MEMNOOK_CACHE_DIR": home}
        run(python, "server.py", "--selftest", "--root", "examples/demo-workspace", env=env)
    run(python, "-m", "pytest", "-q", "-rs", "-n", "auto", *sys.argv[1:])


if __name__ == "__main__":
    main()
