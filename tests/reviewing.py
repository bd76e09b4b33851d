"""What a person sees of the memory, and does to it, for the tests that follow a proposal from start to end."""

import re

from support import write

INBOX, DECIDED, LEDGER = "memory/inbox.md", "memory/curator/decided.md", "memory/curator/ledger.md"


def read(root, name="MEMORY.md"):
    return (root / name).read_bytes().decode() if (root / name).exists() else ""


def undated(root):
    """MEMORY.md without the date and id of each fact."""
    return re.sub(r"\d{4}-\d\d-\d\d \[[0-9a-f]{8}\] ", "", read(root))


def facts(root):
    return re.findall(r"(?m)^- (.*)", undated(root))


def entries(root, name=INBOX):
    """The text of each of memnook's entries, by its id."""
    return {
        key: block for block, key in re.findall(r"(?m)^(## .* proposal (\w{8})\n(?:(?!## ).*\n)*)", read(root, name))
    }


def statuses(root, name=INBOX):
    return {key: re.search(r"(?m)^- status: (\w+)", block)[1] for key, block in entries(root, name).items()}


def propose(client, text, **fields):
    reply = client.call("memory_propose", text=text, **fields).text
    assert "Queued" in reply, reply
    return re.search(r"Queued proposal (\w{8})", reply)[1]


def tick(root, key, box="accept"):
    block = entries(root)[key]
    assert f"- [ ] {box}" in block
    write(root, {INBOX: read(root, INBOX).replace(block, block.replace(f"- [ ] {box}", f"- [x] {box}"))})


def decide(client, root, key, box="accept"):
    """Tick a box, and return what the next memory call says."""
    tick(root, key, box)
    return client.call("memory_get").text


def remember(client, root, text, **fields):
    key = propose(client, text, **fields)
    assert f"Accepted proposal {key}" in decide(client, root, key)
    return key


def pending(client):
    """The ids of the proposals that are up for review."""
    return re.findall(r"(?m)^  proposal (\w{8})", client.call("memory_get", target="inbox").texts[0])
