"""The ready-made configs parse, start a server once their paths are filled in, and agree with `setup`."""

import json
import re
import sys

import pytest
import tomli
from support import PROJECT, write
from test_setup import FILES, KEYS, launch

import server
from test_client import SERVER

EXAMPLES = sorted((PROJECT / "examples/configs").iterdir())
GUIDE = (PROJECT / "install.md").read_text(encoding="utf-8")


def entry_in(text, file):
    if file.suffix == ".yml":  # its values are written as JSON, which is YAML too
        return {key: json.loads(value) for key, value in re.findall(r"(?m)^ {8}(\w+): (.*)", text)}
    data = (tomli.loads if file.suffix == ".toml" else json.loads)(text)
    return (data["mcp"]["servers"] if file.stem == "zcode" else data[KEYS.get(file.stem, "mcpServers")])["memnook"]


@pytest.mark.parametrize("file", EXAMPLES, ids=lambda file: file.name)
def test_an_example_works_and_is_what_setup_gives(file, home, root, monkeypatch):
    text = file.read_text(encoding="utf-8")
    for name, path in {r"python3|python\.exe": sys.executable, r"server\.py": SERVER, "notes": root}.items():
        placeholder = rf'"(?:/path/to/|C:\\\\path\\\\to\\\\)(?:{name})"'
        text, count = re.subn(placeholder, json.dumps(str(path)).replace("\\", "\\\\"), text)
        assert count == 1
    entry = entry_in(text, file)
    monkeypatch.setattr(server, "system_name", lambda: "linux")
    assert entry == entry_in(
        server.snippet(server.HOSTS[file.stem.removesuffix("-windows")], str(root), server.Limits()), file
    )
    write(root, {"tea.md": "oolong"})
    with launch(entry, home) as client:
        client.connect()
        assert client.call("search_files", keyword="oolong").paths == ["tea.md"]


def test_every_host_has_an_example_that_the_guide_links_to():
    assert set(server.HOSTS) == set(FILES)
    assert {file.stem for file in EXAMPLES} >= {*server.HOSTS, "zcode", "dsh"}
    assert set(re.findall(r"\(examples/configs/([^)]+)\)", GUIDE)) == {file.name for file in EXAMPLES}
