"""Release 1.0.0, on another computer, reads and reviews a folder that we wrote, and files nothing wrongly."""

import subprocess
import sys

import pytest
from reviewing import INBOX, decide, facts, pending, propose, read, remember, statuses, tick, undated
from support import write

from test_client import Client, host_env

MEMORY = """# Memory

- 2026-03-01 [aaaa1111] Meets on Tuesday
- 2026-03-01 [bbbb2222] Likes jam

## Project: gateway

- Listens on port 8080
"""
BEYOND_IT = {
    "a project": lambda client: propose(client, "Uses uv", project="gateway"),
    "a project's correction": lambda client: propose(client, "Listens on port 9090", replaces="8080"),
    "several targets": lambda client: propose(client, "Jam on Tuesday", replaces=["aaaa1111", "bbbb2222"]),
    "superseding": lambda client: propose(client, "Yoga on Friday", replaces=propose(client, "Yoga on Monday")),
}


@pytest.fixture
def other_env(tmp_path, root):
    write(root, {"MEMORY.md": MEMORY})
    (tmp_path / "other").mkdir()
    return host_env(tmp_path / "other", root)


@pytest.fixture
def old(old_server, other_env):
    with Client(other_env, [sys.executable, str(old_server)]) as client:
        client.connect()
        yield client


@pytest.fixture
def old_review(old_server, other_env):
    def old_review(*words, typed=""):
        command = [sys.executable, old_server, "review", *words]
        return subprocess.run(command, env=other_env, input=typed, capture_output=True, encoding="utf-8")

    return old_review


def test_it_reads_what_we_accepted_and_lists_what_waits(client, old, old_review, root):
    remember(client, root, "Deploys with Helm", project="gateway", until="2199-01-01")
    keys = [make(client) for make in BEYOND_IT.values()]
    assert old.call("memory_search", query="Helm").paths == ["MEMORY.md"]
    assert "Deploys with Helm" in old.call("memory_ledger").text and old.call("memory_audit").text.startswith("0 ")
    assert all(key in old_review("--list").stdout for key in keys)


def test_it_decides_plain_proposals_and_we_then_move_them(client, old, old_review, root):
    tea, gin = propose(client, "Prefers tea", until="2199-01-01"), propose(client, "Prefers gin")
    decide(old, root, propose(client, "Meets on Friday", replaces="Tuesday"))
    assert old_review("--accept", tea, "--reject", gin).returncode == 0
    assert facts(root) == ["Likes jam", "Listens on port 8080", "Meets on Friday", "Prefers tea (until 2199-01-01)"]
    reply = client.call("memory_propose", text="Uses vim").text
    assert "Gone" not in reply and "mixed" not in reply and list(statuses(root).values()) == ["pending"]


@pytest.mark.parametrize("case", BEYOND_IT)
def test_what_it_cannot_carry_out_whole_waits_for_us_with_its_tick(client, old, old_review, root, case):
    key = BEYOND_IT[case](client)
    assert old_review("--accept", key).returncode == 1
    decide(old, root, key)
    assert read(root) == MEMORY and statuses(root)[key] == "pending"
    assert f"Accepted proposal {key}" in client.call("memory_get").text and pending(client) == []


@pytest.mark.parametrize("case", BEYOND_IT)
def test_it_can_reject_any_proposal(client, old_review, root, case):
    key = BEYOND_IT[case](client)
    assert old_review("--reject", key).returncode == 0
    assert key not in pending(client) and read(root) == MEMORY


def test_if_it_accepts_a_superseded_proposal_the_newer_still_corrects_that(client, old_review, root):
    older = propose(client, "Meets on Monday", replaces="Tuesday")
    newer = propose(client, "Meets on Friday", replaces=older)
    assert old_review("--accept", older).returncode == 0
    decide(client, root, newer)
    assert [fact for fact in facts(root) if "Meets" in fact] == ["Meets on Friday"]


def test_entries_of_both_releases_share_an_inbox(client, old, root):
    keys = [propose(writer, f"Shelf {n} is full") for n, writer in enumerate([old, client, old, client])]
    tick(root, keys[0]), tick(root, keys[1])
    assert f"{INBOX}:" not in client.call("memory_get").text
    tick(root, keys[2]), tick(root, keys[3])
    assert f"{INBOX}:" not in old.call("memory_get").text
    assert undated(root).endswith("".join(f"- Shelf {n} is full\n" for n in range(4)))
