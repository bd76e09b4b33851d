#!/usr/bin/env python3
"""Previews of pictures too large to send: their size, likeness, time and memory, beside Pillow and pypng.

    python tests/bench/images.py [--pngsuite FOLDER] [IMAGE...]

With no IMAGE it makes a 2880x1800 screenshot and an 8-megapixel photograph, as baseline and as progressive JPEG.
Each is read by a fresh server, three times; times are medians, and a ratio is our figure over the other's.
PSNR compares the preview with the original when both are scaled to 1,568 px on the longest side, or to the original's
size if that is less. Pillow decodes the file, scales it to our preview's size or to the viewed size, and encodes it
with its default settings; pypng only decodes.

--pngsuite takes Willem van Schaik's PngSuite. Each valid file is padded until it no longer fits a reply, so that the
server must decode it, and is right if no sample differs from pypng's by more than 2 of 255. Transparent files are
compared on white or dark grey, as the server shows them.

Needs Pillow and pypng: pip install -r tests/bench/requirements.txt. Memory figures need Linux.
"""

import io
import sys
from pathlib import Path
from statistics import median

import png
from common import argument_parser, notes_folder, peak_megabytes, report, require, start, timed
from pictures import PNG_SIGNATURE, encoded, on_white, opened, padded, photo, psnr, screenshot, sent, worst_difference
from PIL import Image

BUDGET, LEAST_BUDGET, VIEWED_SIDE, RUNS = 950_000, 100_000, 1_568, 3
LEAST_DECIBELS, ROUNDING = 20, 2
GROUNDS = "white", "#303030"  # the server lays pale marks on dark grey, so that they show


def made_pictures():
    yield "screenshot.png", encoded(screenshot(2880, 1800))
    yield "baseline.jpg", encoded(photo(3264, 2448), "jpeg", quality=90)
    yield "progressive.jpg", encoded(photo(3264, 2448), "jpeg", quality=90, progressive=True)


def read_once(root, name):
    """Milliseconds, the server's peak MiB, the bytes of its whole reply, and the result."""
    with start(root) as client:
        ms, result = timed(client.call, "read_file", path=name)
        return ms, peak_megabytes(client), len(client.last_line), result


def pillow_preview(data, size, kind):
    return encoded(opened(data).convert("RGB").resize(size, Image.LANCZOS), kind)


def pypng_decode(data):
    return sum(1 for _ in png.Reader(bytes=data).read()[2])


def stacked(pieces):
    """A very tall picture comes in pieces, top first."""
    whole, top = Image.new("RGB", (pieces[0].width, sum(piece.height for piece in pieces))), 0
    for piece in pieces:
        whole.paste(on_white(piece), (0, top))
        top += piece.height
    return whole


def measure(name, data):
    original = on_white(opened(data))
    print(f"{name}: {original.width}x{original.height}, {len(data):,} bytes", flush=True)
    with notes_folder() as root:
        (root / name).write_bytes(data)
        times, peaks, sizes, results = zip(*(read_once(root, name) for _ in range(RUNS)))
        require((root / name).read_bytes() == data, "the file was changed")
    files = sent(results[0])
    require(files, results[0].text)
    require(max(sizes) <= BUDGET, f"{max(sizes):,} bytes are over the budget")
    if files == [data]:
        print(f"  sent unchanged, in a reply of {sizes[0]:,} bytes")
        return
    pieces, side = [opened(file) for file in files], min(VIEWED_SIDE, max(original.size))
    preview, kind = stacked(pieces), pieces[0].format
    likeness = psnr(original, preview, side)
    shape = f"{preview.width}x{preview.height} {kind}" + f" in {len(pieces)} pieces" * (len(pieces) > 1)
    print(f"  preview: {shape}, in a reply of {sizes[0]:,} bytes")
    report(f"PSNR, viewed at {side:,} px", likeness, "dB")
    require(likeness >= LEAST_DECIBELS, "the preview is not like the original")
    viewed = tuple(max(1, round(length * side / max(original.size))) for length in original.size)
    others = [
        (f"Pillow at {max(size):,} px", median(timed(pillow_preview, data, size, kind)[0] for _ in range(RUNS)))
        for size in dict.fromkeys([preview.size, viewed])
    ]
    if data.startswith(PNG_SIGNATURE):
        others.append(("pypng", median(timed(pypng_decode, data)[0] for _ in range(RUNS))))
    report("time", median(times), "ms", others)
    report("peak memory", max(peaks), "MiB")


def reference(data):
    """The picture by pypng, with the samples as stored: its own conversions would apply sBIT, which viewers don't."""
    width, height, rows, info = png.Reader(bytes=data).read()
    planes, scale, image = info["planes"], 255 / (2 ** info["bitdepth"] - 1), Image.new("RGBA", (width, height))
    for y, row in enumerate(rows):
        for x in range(width):
            samples = tuple(row[x * planes : (x + 1) * planes])
            if planes == 1 and not info["greyscale"]:
                image.putpixel((x, y), info["palette"][samples[0]])
                continue
            levels = [round(sample * scale) for sample in samples]
            opacity = levels.pop() if info["alpha"] else 0 if samples == info.get("transparent") else 255
            image.putpixel((x, y), (*(levels * 3)[:3], opacity))
    return image


def shown_rightly(client, root, path):
    data = path.read_bytes()
    (root / path.name).write_bytes(padded(data, 2 * LEAST_BUDGET))
    shown = [Image.open(io.BytesIO(file)) for file in sent(client.call("read_file", path=path.name))]
    wanted = reference(data)
    laid = (Image.alpha_composite(Image.new("RGBA", wanted.size, ground), wanted) for ground in GROUNDS)
    whole = [image.size for image in shown] == [wanted.size]
    return whole and any(worst_difference(shown[0], image) <= ROUNDING for image in laid)


def count_pngsuite(paths):
    with notes_folder() as root, start(root, MEMNOOK_RESPONSE_BUDGET_BYTES=str(LEAST_BUDGET)) as client:
        wrong = [path.name for path in paths if not shown_rightly(client, root, path)]
    print(f"PngSuite: {len(paths) - len(wrong)} of {len(paths)} valid files shown rightly", *wrong, sep="\n  wrong: ")
    return int(bool(wrong))


def main():
    parser = argument_parser(__doc__)
    parser.add_argument(
        "images", nargs="*", type=Path, metavar="IMAGE", help="your own files, in place of the made ones"
    )
    parser.add_argument("--pngsuite", type=Path, metavar="FOLDER", help="also count the files shown rightly")
    options = parser.parse_args()
    if missing := [str(path) for path in options.images if not path.is_file()]:
        parser.error(f"no such file: {', '.join(missing)}")
    # Names that start with x are the suite's damaged files.
    suite = sorted(options.pngsuite.glob("[!x]*.png")) if options.pngsuite else []
    if options.pngsuite and not suite:
        parser.error(f"no PNG files in {options.pngsuite}")
    for name, data in [(path.name, path.read_bytes()) for path in options.images] or made_pictures():
        measure(name, data)
    return count_pngsuite(suite) if suite else 0


if __name__ == "__main__":
    sys.exit(main())
