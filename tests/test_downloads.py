"""Images from URLs. Names resolve from a table, and whatever address is dialled, only our own server is reached."""

import json
import shutil
import ssl
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

import pytest
from pictures import sent, swatch
from support import snapshot, wait_until, write
from test_protocol import call, cancel

PUBLIC, PUBLIC_V6 = "11.22.33.44", "2a00:1111::1"  # only ever labels: the stand-in dials loopback in their place
PRIVATE = ["127.0.0.1", "127.9.9.9", "0.0.0.0", "10.1.2.3", "172.16.0.9", "192.168.7.7", "169.254.7.7", "100.64.0.9"]
PRIVATE += ["224.0.0.9", "255.255.255.255", "::1", "::", "fe80::7", "fc00::7", "fec0::7", "ff0e::7", "::10.1.2.3"]
PRIVATE += ["::ffff:127.0.0.1", "64:ff9b::10.1.2.3", "64:ff9b:1::7", "2002:a01:203::"]
NAMES = {  # the answers to each look-up in turn; the last is repeated
    "pictures.test": [[PUBLIC]],
    "other.test": [[PUBLIC]],
    "xn--wcsw84d.test": [[PUBLIC]],
    "six.test": [[PUBLIC_V6]],
    "both.test": [[PUBLIC_V6, PUBLIC]],
    "nas.test": [["192.168.7.7"]],
    "localhost": [["127.0.0.1"]],
    "mixed.test": [[PUBLIC, "10.1.2.3"]],
    "rebinding.test": [[PUBLIC], ["127.0.0.1"]],
    **{f"private{n}.test": [[address]] for n, address in enumerate(PRIVATE)},
}
NETWORK = """
import json, socket
names, port, log, unreachable = {!r}, {!r}, {!r}, {!r}
numeric = socket.getaddrinfo

def record(*event):
    with open(log, "a") as file:
        print(json.dumps(event), file=file)

def resolve(host, port, *_, **__):
    record("resolve", host)
    if host == "stuck.test":
        time.sleep(600)
    answers = names.get(host.encode("idna").decode())
    if not answers:
        return numeric(host, port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
    addresses = answers.pop(0) if len(answers) > 1 else answers[0]
    return [(socket.AF_INET6 if ":" in a else socket.AF_INET, socket.SOCK_STREAM, 6, "", (a, port)) for a in addresses]

def dial(address, timeout=None, *_, **__):
    record("dial", *address)
    if address[0] in unreachable:
        raise OSError(errno.ENETUNREACH, "Network is unreachable")
    connection = socket.socket()
    connection.settimeout(timeout)
    connection.connect(("127.0.0.1", port))
    return connection

def fence(event, arguments):
    if event in ("socket.connect", "socket.sendto") and arguments[1] != ("127.0.0.1", port):
        raise RuntimeError("a connection went around the stand-in")

socket.getaddrinfo, socket.create_connection = resolve, dial
sys.addaudithook(fence)
"""
OK, SIZED = b"HTTP/1.1 200 OK\r\n", b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n" % (len(swatch()), swatch())
ANSWERS = {  # what is sent at once, and what is then repeated until the client leaves
    "unsized": (OK + b"\r\n" + swatch(), b""),
    "chunked": (CHUNKED + b"0\r\n\r\n", b""),
    "jpeg.png": (OK + b"Content-Type: text/html\r\n\r\n" + swatch(kind="jpeg"), b""),
    "html.png": (OK + b"Content-Type: image/png\r\n\r\n<!doctype html><p>Sign in", b""),
    "missing": (b"HTTP/1.1 404 Not Found\r\n\r\n" + swatch(), b""),
    "empty": (SIZED % 0, b""),
    "broken": (SIZED % 9999 + swatch(), b""),
    "broken-chunks": (CHUNKED, b""),
    "not-http": (b"hello\r\n", b""),
    "silent": (b"", b""),
    "nowhere": (b"HTTP/1.1 302 Found\r\n\r\n", b""),
    "loop": (b"HTTP/1.1 302 Found\r\nLocation: /loop\r\n\r\n", b""),
    "vast": (SIZED % ((100 << 20) + 1) + swatch(), b"\0"),
    "endless": (OK + b"\r\n" + swatch(), bytes(1 << 22)),
    "slow-body": (SIZED % 10**6 + swatch(), b"\0"),
    "slow-headers": (OK + b"X-Wait: ", b"z"),
}


class Handler(BaseHTTPRequestHandler):
    """/<status>/<target> redirects, the names in ANSWERS misbehave, and any other path is a picture."""

    def do_GET(self):
        self.server.requests.append((self.headers["Host"], self.path))
        name, _, target = self.path[1:].partition("/")
        first, repeated = ANSWERS.get(name, (SIZED % len(swatch()) + swatch(), b""))
        if name.isdigit():
            first = f"HTTP/1.1 {name} Moved\r\nLocation: {unquote(target)}\r\n\r\n".encode()
        with suppress(OSError):
            self.wfile.write(first)
            while repeated and not self.server.ending.wait(0.01):
                self.wfile.write(repeated)


class Web(ThreadingHTTPServer):
    def __init__(self, start, root, log):
        super().__init__(("127.0.0.1", 0), Handler)
        self.start, self.root, self.log, self.requests, self.ending = start, root, log, [], threading.Event()
        log.touch()

    def server_bind(self):  # without the look-up of this computer's name
        self.socket.bind(self.server_address)
        self.port = self.socket.getsockname()[1]

    def client(self, patch="", unreachable=(), **env):
        return self.start(patch=NETWORK.format(NAMES, self.port, str(self.log), unreachable) + patch, **env)

    def events(self, kind):
        return [tuple(rest) for event, *rest in map(json.loads, self.log.read_text().splitlines()) if event == kind]

    def save(self, client, *urls):
        """The reply's text and the pictures stored. The note's text is saved whatever becomes of them."""
        before = snapshot(self.root)
        text = client.call("save_file", path=f"note{len(before)}.md", content="kept", images=urls).text
        new = {name: data for name, data in snapshot(self.root).items() if name not in before}
        assert new.pop(f"note{len(before)}.md").startswith(b"kept")
        assert text.count("not saved") == len(urls) - len(new)
        return text, list(new.values())


@pytest.fixture
def web(start, root, tmp_path):
    with Web(start, root, tmp_path / "network.log") as web:
        threading.Thread(target=web.serve_forever, args=(0.01,), daemon=True).start()
        yield web
        web.ending.set()
        web.shutdown()


def moved(target, status=302, host="pictures.test"):
    return f"http://{host}/{status}/{quote(target, safe='')}"


def test_a_public_picture_is_downloaded_from_the_address_that_was_checked(web):
    client = web.client()
    for url, address, request in [
        ("http://pictures.test/a.png?w=1&h=2#top", (PUBLIC, 80), ("pictures.test", "/a.png?w=1&h=2")),
        ("HTTP://Pictures.test:8080", (PUBLIC, 8080), ("pictures.test:8080", "/")),
        ("http://pictures.test/雨 a%20b.png", (PUBLIC, 80), ("pictures.test", "/%E9%9B%A8%20a%20b.png")),
        ("http://图片.test/a", (PUBLIC, 80), ("xn--wcsw84d.test", "/a")),
        ("http://six.test/a", (PUBLIC_V6, 80), ("six.test", "/a")),
        (f"http://[{PUBLIC_V6}]:81/a", (PUBLIC_V6, 81), (f"[{PUBLIC_V6}]:81", "/a")),
        ("http://pictures.test/unsized", (PUBLIC, 80), ("pictures.test", "/unsized")),
        ("http://pictures.test/chunked", (PUBLIC, 80), ("pictures.test", "/chunked")),
    ]:
        assert web.save(client, url)[1] == [swatch()], url
        assert (web.events("dial")[-1], web.requests[-1]) == (address, request)


def test_the_content_decides_what_was_downloaded(web):
    text, stored = web.save(web.client(), "http://pictures.test/html.png", "http://pictures.test/jpeg.png")
    assert stored == [swatch(kind="jpeg")] and "not a picture" in text and ".jpg" in text and "Sign in" not in text


def test_the_next_address_is_tried_when_one_is_unreachable(web):
    text, stored = web.save(web.client(unreachable=[PUBLIC_V6]), "http://both.test/a", "http://six.test/a")
    assert stored == [swatch()] and "unreachable" in text


def test_off_touches_no_network(web):
    text, stored = web.save(web.client(MEMNOOK_DOWNLOADS="off"), "http://pictures.test/a.png")
    assert stored == [] and "MEMNOOK_DOWNLOADS" in text and web.log.read_text() == ""


def test_private_addresses_are_never_dialled_by_default(web):
    client, hosts = web.client(), [f"private{n}.test" for n in range(len(PRIVATE))]
    for host in [*hosts, "localhost", "mixed.test", "127.0.0.1", "[::1]", "pictures.test@nas.test"]:
        text, stored = web.save(client, f"http://{host}/a.png", f"https://{host}/a.png", moved(f"http://{host}/a.png"))
        assert stored == [] and text.count("MEMNOOK_DOWNLOADS=any") == 3, host
    assert web.save(client, "http://2130706433/a", "http://0x7f.1/a", "http://127.1/a")[1] == []
    assert set(web.events("dial")) == {(PUBLIC, 80)} and all(path.startswith("/302/") for _, path in web.requests)


def test_any_allows_private_addresses(web):
    urls = ["http://nas.test/a.png", moved("http://localhost:81/a.png")]
    assert web.save(web.client(MEMNOOK_DOWNLOADS="any"), *urls)[1] == [swatch()] * 2
    assert web.events("dial") == [("192.168.7.7", 80), (PUBLIC, 80), ("127.0.0.1", 81)]


def test_a_name_that_changes_its_answer_never_leads_to_a_private_address(web):
    text, stored = web.save(web.client(), moved("/a.png", host="rebinding.test"))
    assert stored == [] and "private" in text and web.events("dial") == [(PUBLIC, 80)]


def test_redirects_are_followed(web):
    urls = [moved("http://other.test/a.png", status) for status in (301, 302, 303, 307, 308)]
    urls += [moved("//other.test/a.png"), moved(moved("/雨 b.png"))]
    assert web.save(web.client(), *urls)[1] == [swatch()] * len(urls)
    assert web.requests.count(("other.test", "/a.png")) == 6
    assert web.requests[-1] == ("pictures.test", "/%E9%9B%A8%20b.png")


def test_a_redirect_leads_only_to_the_web(web, home):
    write(home, {"private.png": swatch(1)})
    urls = [moved((home / "private.png").as_uri()), moved("ftp://other.test/a.png"), moved("clipboard:")]
    assert web.save(web.client(MEMNOOK_DOWNLOADS="any"), *urls)[1] == []
    assert set(web.events("resolve")) == {("pictures.test",)}


def test_every_failure_is_a_remark_with_a_reason(web):
    client, names = web.client(), ["missing", "empty", "broken", "broken-chunks", "not-http", "silent", "nowhere"]
    urls = [f"http://pictures.test/{name}" for name in [*names, "loop"]]
    for url in [*urls, "http://unknown.test/a", "http://", "http://[oops/a", "http://pictures.test:99999/a"]:
        text, stored = web.save(client, url)
        assert stored == [] and len(text.partition(url)[2]) > 5, text
    assert "404" in web.save(client, urls[0])[0] and len(web.requests) < 40


@pytest.mark.parametrize("name", ["vast", "endless"])
def test_a_download_stops_at_100_megabytes(web, name):
    text, stored = web.save(web.client(), f"http://pictures.test/{name}")
    assert stored == [] and "100 MB" in text


@pytest.mark.parametrize("url", ["pictures.test/slow-body", "pictures.test/slow-headers", "stuck.test/a"])
def test_slow_downloads_share_one_deadline_and_hold_up_nothing_else(web, home, url):
    write(home, {"local.png": swatch(1)})
    client = web.client("server.DOWNLOAD_SECONDS = 0.3")
    assert web.save(client, f"http://{url}", "http://other.test/a.png", "~/local.png")[1] == [swatch(1)]
    assert client.close() == 0
    assert ("other.test",) not in web.events("resolve"), "nothing is begun once the time is up"


def test_reading_a_note_never_downloads_its_images(web, root):
    text = '![](http://pictures.test/a.png) ![](//pictures.test/a.png) <img src="https://pictures.test/a.png">'
    write(
        root, {"note.md": text + " ![][r] ![](data:image/png;a.png)\n\n[r]: http://other.test/a.png", "a.png": swatch()}
    )
    result = web.client(MEMNOOK_DOWNLOADS="any").call("read_file", path="note.md")
    assert sent(result) == [] and "Not shown" not in result.text and web.log.read_text() == ""


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_https_checks_the_certificate_against_the_name(web, tmp_path):
    key, certificate = str(tmp_path / "key.pem"), str(tmp_path / "certificate.pem")
    command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=pictures.test -addext subjectAltName=DNS:pictures.test"
    )
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    web.get_request = lambda: (context.wrap_socket(web.socket.accept()[0], server_side=True), ("", 0))
    text, stored = web.save(web.client(SSL_CERT_FILE=certificate), "https://pictures.test/a", "https://other.test/a")
    assert stored == [swatch()] and "certificate" in text
    assert web.save(web.client(), "https://pictures.test/a")[1] == []
    assert web.requests == [("pictures.test", "/a")] and set(web.events("dial")) == {(PUBLIC, 443)}


@pytest.mark.parametrize("name", ["slow-body", "slow-headers"])
def test_a_cancelled_download_saves_nothing_and_the_next_call_does_not_wait_for_it(web, root, name):
    client = web.client(patch="server.DOWNLOAD_SECONDS = 3600")
    images = ["http://pictures.test/a.png", f"http://pictures.test/{name}"]
    client.send(call("slow", "save_file", path="a.md", content="tea", images=images))
    wait_until(lambda: len(web.requests) == 2)
    client.send(cancel("slow"))
    client.call("list_directory")
    assert client.close() == 0 and snapshot(root) == {}
