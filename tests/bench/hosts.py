#!/usr/bin/env python3
"""Whether the memory reaches a real host's model unasked, and whether a page of a note arrives whole.

Claude Code and Codex are installed from npm into FOLDER, unless they are there. Each is then set up in a temporary
home, and chats with a stand-in for its model, in a network namespace that has only loopback. No account is used.
Needs Linux, npm and `unshare`. The status is 1 if a check fails.
"""

import fcntl
import json
import os
import re
import socket
import struct
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from common import SERVER, argument_parser, host_env, notes_folder

MEMORY = """# Memory

- Keeps a tortoise called Marzipan.

## Project: ferry

- The timetable lives on Gannet.

## Project: bakery

- The oven is called Vesuvius.
"""
LOG_LINE = "An unreviewed remark about Quokka."
ROWS = [f"Row {number:04} of the timetable, 渡轮时刻表, which a host may cut." for number in range(3_000)]
READ = json.dumps({"path": "timetable.md"})


def write(folder, texts):
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())


class ClaudeCode:
    name = "claude-code"
    package = "@anthropic-ai/claude-code@2.1.358"
    program = "@anthropic-ai/claude-code-linux-*/claude"
    arguments = ("--print", "Good morning", "--allowedTools", "mcp__memnook__read_file")
    endpoint = "/v1/messages"

    def prepare(self, home, url):
        """Writes the host's config, and returns its environment."""
        write(home, {".claude.json": "{}"})
        quiet = {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "ENABLE_TOOL_SEARCH": "false"}
        return {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "unused", **quiet}

    def tool_results(self, request):
        contents = [message["content"] for message in request["messages"] if isinstance(message["content"], list)]
        return [block["content"] for content in contents for block in content if block["type"] == "tool_result"]

    def events(self, *, read):
        """The model's answer: a call of read_file, or a last word."""
        usage = {"input_tokens": 0, "output_tokens": 0}
        message = {"id": f"msg_{read}", "role": "assistant", "content": [], "usage": usage}
        if read:
            block = {"type": "tool_use", "id": "toolu_read", "name": "mcp__memnook__read_file", "input": {}}
            delta = {"type": "input_json_delta", "partial_json": READ}
        else:
            block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": "Bye."}
        yield "message_start", {"message": message}
        yield "content_block_start", {"index": 0, "content_block": block}
        yield "content_block_delta", {"index": 0, "delta": delta}
        yield "content_block_stop", {"index": 0}
        yield "message_delta", {"delta": {"stop_reason": "tool_use" if read else "end_turn"}, "usage": usage}
        yield "message_stop", {}


class Codex:
    name = "codex"
    package = "@openai/codex@0.177.3"
    program = "@openai/codex-linux-*/vendor/*/bin/codex"
    # With no screen, nobody can trust the hook in /hooks. The only hook in this home is the one that `setup` wrote.
    arguments = ("exec", "--skip-git-repo-check", "--dangerously-bypass-hook-trust", "Good morning")
    endpoint = "/v1/responses"

    def prepare(self, home, url):
        provider = f'name = "stand-in"\nwire_api = "responses"\nbase_url = "{url}/v1"\n'
        config = f'model = "stand-in"\nmodel_provider = "stand-in"\n\n[model_providers.stand-in]\n{provider}'
        write(home, {".codex/config.toml": config})
        return {}

    def tool_results(self, request):
        return [item["output"] for item in request["input"] if item.get("type") == "function_call_output"]

    def events(self, *, read):
        if read:
            item = {"type": "function_call", "call_id": "read", "arguments": READ}
            item.update(namespace="mcp__memnook", name="read_file")
        else:
            item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Bye."}]}
        yield "response.output_item.done", {"item": item}
        yield "response.completed", {"response": {"id": f"resp_{read}"}}


HOSTS = [ClaudeCode(), Codex()]


@contextmanager
def stand_in_model(host):
    """Gives its address, and a list that fills with the requests of the chat. It reads one note and says goodbye."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if self.path.partition("?")[0] != host.endpoint:
                return self.send_error(404)
            is_chat = bool(request.get("tools"))  # a host also asks for titles and the like
            if is_chat:
                requests.append(request)
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            for kind, fields in host.events(read=is_chat and not host.tool_results(request)):
                self.wfile.write(f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


def chat(host, program, *setup_flags):
    """What the model is sent in one chat, which starts in a folder below the project "ferry"."""
    with notes_folder() as top, stand_in_model(host) as (url, requests):
        home, root = top.with_name("home"), top / "Li's 笔记"
        write(root, {"MEMORY.md": MEMORY, "timetable.md": "\n".join(ROWS), "logs/ferry.md": LOG_LINE})
        folder = home / "Ferry/src"
        folder.mkdir(parents=True)
        env = host_env(home, "", **host.prepare(home, url))
        setup = [sys.executable, SERVER, "setup", host.name, "--yes", "--root", root, *setup_flags]
        for command in (setup, [program, *host.arguments]):
            done = subprocess.run(command, env=env, cwd=folder, input=b"", capture_output=True, timeout=180)
            if done.returncode:
                sys.exit(f"{command[0]} failed:\n{(done.stdout + done.stderr).decode(errors='replace')}")
    return requests


def text_in(value):
    """Every string in some JSON."""
    if isinstance(value, (dict, list)):
        return "\n".join(map(text_in, value.values() if isinstance(value, dict) else value))
    return str(value)


def checks(host, program):
    requests = chat(host, program)
    opening = text_in(requests[0])
    yield "is told the general facts and the project's", "Marzipan" in opening and "Gannet" in opening
    yield "is told no other project's fact", "Vesuvius" not in opening
    yield "is told the log's name, and not its text", "logs/ferry.md" in opening and LOG_LINE not in opening
    page = text_in(host.tool_results(requests[-1]))
    header = re.search(r"lines 1-(\d+) of", page)
    promised = ROWS[: int(header[1])] if header else []
    arrived = [line for line in page.split("\n") if line.startswith("Row ")]
    yield f"gets a page whole ({len(arrived)} of {len(promised)} lines)", bool(promised) and arrived == promised
    yield "is told no fact after `setup --no-hooks`", "Marzipan" not in text_in(chat(host, program, "--no-hooks"))


def raise_loopback():
    """It is down in a new namespace, and `ip` may not be installed."""
    set_flags, up = 0x8914, 1  # SIOCSIFFLAGS, IFF_UP
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sh", b"lo", up).ljust(40, b"\0"))


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("folder", metavar="FOLDER", type=Path, help="where the hosts are kept between runs")
    folder = parser.parse_args().folder.resolve()
    modules = folder / "node_modules"
    if not all(any(modules.glob(host.program)) for host in HOSTS):
        packages = [host.package for host in HOSTS]
        subprocess.run(["npm", "install", "--ignore-scripts", "--prefix", folder, *packages], check=True)
    if os.environ.get("MEMNOOK_BENCH_OUTER_NETWORK") in (None, network := os.readlink("/proc/self/ns/net")):
        os.environ["MEMNOOK_BENCH_OUTER_NETWORK"] = network
        as_root = ["--map-root-user"] if os.geteuid() else []
        os.execvp("unshare", ["unshare", "-n", *as_root, sys.executable, *sys.argv])
    raise_loopback()
    results = []
    for host in HOSTS:
        print(host.package)
        for claim, holds in checks(host, min(modules.glob(host.program))):
            print(f"  {'ok' if holds else 'FAIL':<5} the model {claim}", flush=True)
            results.append(holds)
    print(f"{sum(results)} of {len(results)} hold")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
