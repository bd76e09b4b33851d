#!/usr/bin/env python3
"""How time and peak memory grow when a text is ten times as long. Linear growth is a ratio of 10 or less.

    python tests/bench/growth.py [--size BYTES] [TEXT...]

Each figure is one tool call in a fresh process: its processor time, and the rise in the process's peak memory.
Exits with 1 if a ratio is over 20. Needs Linux.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from itertools import count
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
WORST_RATIO, CPU_SECONDS = 20, 60
LEAST_SECONDS, LEAST_MEGABYTES = 0.005, 1  # smaller figures are noise
# Each text is its pattern over and over, with a running number for any "{n}".
TEXTS = {
    "ordinary": "## Week {n}\n\n- Met Ana about the [plan](a.md) for `gate{n}` #work\n- 周五评审第{n}版权限设计。\n\n",
    "one word": "a",
    "one Chinese line": "权限设计",
    "distinct words": "w{n}x ",
    "blank lines": "\n",
    "spaces": " ",
    "tabs and quotes": "\t>",
    "mixed line ends": "a\r\n\r\r\n",
    "short lines": "- x\n",
    "headings": "# a\n## b\n### c\n",
    "underlines": "a\n=\n\n",
    "hashes": "#",
    "tags": " #t{n}",
    "dashes": "---\n",
    "backticks": "`",
    "code spans": "`a``b```c",
    "fences": "```\n~~~\n",
    "nested fences": "1. ```\n> ```\n    ~~~\nx\n",
    "open comments": "<!--\n<pre\n<code>",
    "nested bullets": "- a{n}\n  - b\n    c\n",
    "indented code": "\n\n    #x",
    "brackets": "[",
    "open links": "![a](",
    "nested links": "](()",
    "dead links": "![](gone{n}.png) [[page{n}]]\n",
    "definitions": "[a{n}]: b{n}.png\n[a{n}]\n",
    "image tags": "<img ",
    "comments": "<!-- end ",
    "paths": "a/",
    "digits": "2026-1",
    "accents": "\u0301\u0316",
    "fields": "- status: pending\n",
    "proposals": "## p\n- text: fact {n}\n- status: pending\n",
    "like proposals": "## p\n- text: same\n- status: pending\n",
    "key openings": "-----BEGIN ",
    "key prefixes": "sk-",
    "token openings": "eyJaaaaaaaa.",
    "bearers": "Bearer ",
    "addresses": "://a:",
    "passwords": "password:",
    "secrets": "token=a",
    "credentials": "password: x{n}!yyyy\n",
}
# For each kind of work: the files that hold the text, and the call.
WORK = {
    "read": (["a.md"], "read_file", {"path": "a.md", "section": "Top"}),
    "search": (["a.md"], "search_files", {"keyword": "quince"}),
    "edit": (["a.md"], "save_file", {"path": "a.md", "mode": "overwrite", "section": "Last", "content": "new"}),
    "propose": (["MEMORY.md", "memory/inbox.md"], "memory_propose", {"text": "Likes quince jam"}),
    "audit": (["MEMORY.md", "memory/inbox.md", "skills/s/SKILL.md"], "memory_audit", {}),
}


def make_files(root, names, pattern, size):
    pieces, numbers = [], count()
    while size > 0:
        pieces.append("".join(pattern.replace("{n}", str(next(numbers))) for _ in range(20)).encode())
        size -= len(pieces[-1])
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"# Last\nquince\n# Top\n" + b"".join(pieces))


def peak_megabytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def call_once(folder, work):
    """Runs in the child process."""
    import resource

    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    sys.path.insert(0, str(PROJECT))
    import server

    _, tool, arguments = WORK[work]
    for name in ("warm-up", "notes"):  # the first call pays for imports and for compiling patterns
        env = {"MEMNOOK_CACHE_DIR": f"{folder}/cache", "MEMNOOK_INDEX_MAX_BYTES": "50000000"}
        app = server.App(server.read_settings(env, f"{folder}/{name}"))
        began, peak = time.process_time(), peak_megabytes()
        server.run_tool(app, getattr(server, tool), **arguments)
    print(json.dumps([time.process_time() - began, peak_megabytes() - peak]))


def measure(text, work, size):
    with tempfile.TemporaryDirectory() as folder:
        make_files(Path(folder, "warm-up"), WORK[work][0], TEXTS["ordinary"], 1)
        make_files(Path(folder, "notes"), WORK[work][0], TEXTS[text], size)
        command = [sys.executable, __file__, "--child", folder, work]
        done = subprocess.run(command, env={"HOME": folder}, stdout=subprocess.PIPE)
    return json.loads(done.stdout) if done.returncode == 0 else (float("inf"),) * 2


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("texts", nargs="*", metavar="TEXT", help=f"any of: {', '.join(TEXTS)}")
    parser.add_argument("--size", type=int, default=30_000, help="bytes of the shorter text (default: 30000)")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options, worse = parser.parse_args(), []
    if options.child:
        return call_once(*options.child)
    print(f"time ratio / memory ratio (seconds and MB at {10 * options.size:,} bytes)")
    print(" " * 17 + "".join(f"{work:<25}" for work in WORK))
    for text in options.texts or TEXTS:
        print(f"{text:<17}", end="")
        for work in WORK:
            (short, small), (long, large) = (measure(text, work, options.size * times) for times in (1, 10))
            ratios = long / max(short, LEAST_SECONDS), large / max(small, LEAST_MEGABYTES)
            worse += [f"{work} on {text}"] * (not all(ratio <= WORST_RATIO for ratio in ratios))
            print(f"{ratios[0]:.1f} / {ratios[1]:.1f} ({long:.2f}, {large:.0f})".ljust(25), end="", flush=True)
        print()
    print("Worse than linear:", ", ".join(worse) or "nothing")
    return int(bool(worse))


if __name__ == "__main__":
    sys.exit(main())
