"""Time a move by how many notes link to the moved one, and by how many notes the folder has.

python tests/bench/moves.py [--notes 1000 10000] [--links 10 100] [--rounds 9]

It makes its own notes. The servers take turns within each round, so that a busy machine slows all figures alike.
"""

import random
from collections import defaultdict
from contextlib import ExitStack
from statistics import median

from common import argument_parser, notes_folder, report, require, search, start, timed


def make_notes(root, count, link_counts):
    """Each note links to three others. For each link count there is a hub, to which that many notes link."""
    chance = random.Random(13)
    words = ["".join(chance.choices("abcdefghijklmnop", k=6)) for _ in range(5000)]
    for number in range(count):
        links = [f"[[note {chance.randrange(count)}]]" for _ in range(3)]
        links += [f"[[hub {wanted} a]]" for wanted in link_counts if number < wanted]
        folder = root / f"folder {number % (count // 50 or 1)}"
        folder.mkdir(exist_ok=True)
        (folder / f"note {number}.md").write_text(" ".join([*chance.choices(words, k=150), *links]) + "\n")
    for wanted in link_counts:
        (root / f"hub {wanted} a.md").write_text("A hub.\n")


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--notes", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--links", type=int, nargs="+", default=[10, 100])
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    times = defaultdict(list)
    with ExitStack() as stack:
        clients = {}
        for count in options.notes:
            root = stack.enter_context(notes_folder())
            make_notes(root, count, options.links)
            clients[count] = stack.enter_context(start(root))
            search(clients[count], "hub")
        for turn in range(options.rounds):
            old, new = "ba" if turn % 2 else "ab"
            for count, client in clients.items():
                for links in options.links:
                    took, reply = timed(client.call, "move_file", path=f"hub {links} {old}", to=f"hub {links} {new}")
                    require(f"updated in {links:,} file" in reply.text, reply.text)
                    times[count, links].append(took)
    print(f"A move, median of {options.rounds}")
    fewest_notes, fewest_links = options.notes[0], options.links[0]
    for (count, links), taken in times.items():
        others = [(f"at {fewest_notes:,} notes", median(times[fewest_notes, links]))] * (count != fewest_notes)
        others += [(f"with {fewest_links} links", median(times[count, fewest_links]))] * (links != fewest_links)
        report(f"{count:,} notes, {links} linking", median(taken), "ms", others)


if __name__ == "__main__":
    main()
