"""Fixtures that run the real server on real files, always with a temporary home folder."""

import subprocess

import pytest
from hypothesis import HealthCheck, settings
from support import PROJECT, launcher

from test_client import HANDSHAKE, Client, host_env

RELEASE_1 = "8d690c9"

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the stress and fuzz tests at full size")


@pytest.fixture
def full(request):
    return request.config.getoption("--full")


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


@pytest.fixture
def root(tmp_path):
    (tmp_path / "notes").mkdir()
    return tmp_path / "notes"


@pytest.fixture
def start(home, root):
    """start(*flags, patch="", version=HANDSHAKE, **env) gives a connected client; version=None skips connecting."""
    clients = []

    def start(*flags, patch="", version=HANDSHAKE, **env):
        clients.append(Client(host_env(home, root, **env), [*launcher(patch), *map(str, flags)]))
        if version:
            clients[-1].connect(version)
        return clients[-1]

    yield start
    for client in clients:
        client.close()


@pytest.fixture
def client(start):
    return start()


@pytest.fixture
def cli(home, root):
    """cli(*words, typed="", patch="", **env) runs a command, and gives its status and everything that it printed."""

    def cli(*words, typed="", patch="", **env):
        return subprocess.run(
            [*launcher(patch), *map(str, words)],
            input=typed,
            env=host_env(home, root, **env),
            cwd=home,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            timeout=120,
        )

    return cli


@pytest.fixture(scope="session")
def old_server(tmp_path_factory):
    """The path of server.py as released in 1.0.0, which may still be running on the same folder."""
    try:
        shown = subprocess.run(["git", "show", f"{RELEASE_1}:server.py"], cwd=PROJECT, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"release 1.0.0 is read from commit {RELEASE_1}, and this copy has no git history")
    path = tmp_path_factory.mktemp("release-1") / "server.py"
    path.write_bytes(shown.stdout)
    return path
