"""Every connection in these tests ends at the test's own server, whatever the guards do."""

import asyncio
import gzip
import socket
import ssl
import subprocess
import sys
import threading

import pytest
import trustme
from aiohttp import web

from callboard import File
from callboard.actors.context import Context
from callboard.actors.definition import Definition
from callboard.actors.toolbox import Toolbox
from callboard.actors.tools.web import fetch
from callboard.actors.tools.web.hosts import Hosts, is_public
from callboard.contracts.errors import CallboardError, ToolError
from callboard.contracts.team import TeamSpec
from support.files import PDF, PNG
from support.model_server import calls
from support.world import World, in_turn

pytestmark = pytest.mark.filterwarnings("ignore:SOCKS support")  # From importing trafilatura.

PRIVATE, PUBLIC = "127.0.0.1", "127.0.0.2"
"""The second stands in for a public address, so that no test names a real one to a socket."""
KEY = "BSAsecret123"
ARTICLE = "The café keeps twelve lanterns in a crate behind the counter, for the winter. " * 6
PAGE = f"""<html><body><nav><a href="/">Menu</a></nav><script>track()</script><article>
<p>{ARTICLE}See <a href="/more">the list</a>.</p></article><footer>Imprint</footer></body></html>"""


class Net:
    def __init__(self):
        self.names, self.pages = {}, {}
        self.requests, self.connected = [], []

    def serve(self, path, **response):
        self.pages[path] = response

    def redirect(self, path, to):
        self.serve(path, status=302, headers={"Location": to, "Set-Cookie": "a=b"})

    async def handle(self, request):
        self.requests.append(request)
        if request.path == "/hang":
            await asyncio.Event().wait()
        return web.Response(**self.pages.get(request.path, {"text": "hello"}))

    def resolve(self, host, port, *_, **__):
        answers = self.names.get(host, [[PUBLIC]])
        if not (addresses := answers.pop(0) if len(answers) > 1 else answers[0]):
            raise socket.gaierror(socket.EAI_NONAME, "unknown")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (each, port)) for each in addresses]


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture(autouse=True)
async def net(monkeypatch, authority):
    # Another kind of loop would connect without going through `socket`.
    assert isinstance(asyncio.get_running_loop(), asyncio.SelectorEventLoop)
    net, connect = Net(), socket.socket.connect
    runner = web.ServerRunner(web.Server(net.handle, handler_cancellation=True))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("site.test").configure_cert(tls)
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
    plain, secure = runner.addresses

    def fenced(sock, address):
        net.connected.append(address[:2])
        if sock.family != socket.AF_INET:
            raise ConnectionRefusedError
        connect(sock, secure if address[1] == 443 else plain)

    monkeypatch.setattr(socket.socket, "connect", fenced)
    monkeypatch.setattr(socket, "getaddrinfo", net.resolve)
    monkeypatch.setattr(fetch, "is_public", lambda address: address == PUBLIC or is_public(address))
    yield net
    await runner.cleanup()


async def opened(name, env=None, **settings):
    spec = TeamSpec(team="t", agents={"a": {}}, tools={name: settings})
    (tool,) = await Toolbox(Definition(spec, None, env or {})).open(name)
    assert tool.untrusted
    return tool


async def get(url, hosts=("site.test",), **settings):
    tool = await opened("http_get", hosts=list(hosts), **settings)
    return await tool.run({"url": url}, Context("t"))


async def search(query="lanterns", key=KEY, **settings):
    tool = await opened("web_search", {"BRAVE_API_KEY": key}, **settings)
    return await tool.run({"query": query}, Context("t"))


@pytest.mark.parametrize(
    ("entry", "url"),
    [
        ("site.test", "HTTP://SITE.test.:81/a b"),
        ("*.site.test", "https://a.b.site.test"),
        ("site.test:443", "https://site.test"),
        ("bücher.test", "http://xn--bcher-kva.test"),
        ("[::1]:81", "http://[0:0::1]:81"),
    ],
)
def test_a_listed_host_is_admitted_however_it_is_spelt(entry, url):
    assert Hosts([entry]).admit(url).named == ("*" not in entry)


@pytest.mark.parametrize(
    "url",
    [
        *("http://other.test", "http://site.test.other.test", "http://mysite.test", "site.test"),
        *("http://wild.test", "http://notwild.test", "http://port.test", "http://port.test:82"),
        *("http://site.test@other.test", "http://u:p@site.test", "http://other.test\\@site.test"),
        *("http://other.test#@site.test", "http://other.test\\.wild.test", "http://a%2f.wild.test"),
        *(
            "ftp://site.test",
            "file:///nothing",
            "http://",
            "http://site.test:99999",
            "http://[",
            "",
        ),
        pytest.param("http://site.test/" + "x" * 9000, id="long"),
    ],
)
async def test_what_is_not_listed_is_never_connected_to(net, url):
    with pytest.raises(ToolError):
        await get(url, ["site.test", "*.wild.test", "port.test:81"])
    assert net.connected == []


@pytest.mark.parametrize(
    "host",
    [
        *("127.0.0.1", "127.0.0.1.", "inside.test", "[::1]", "[::ffff:127.0.0.1]", "[::1%25lo]"),
        *("2130706433", "0x7f000001", "0177.0.0.1", "127.1", "127\u30020\u30020\u30021"),
    ],
)
async def test_a_wildcard_never_reaches_a_private_address(net, host):
    net.names["inside.test"] = [[PRIVATE]]
    with pytest.raises(ToolError, match=r"private address|no valid host"):
        await get(f"http://{host}/", ["*", "*.test"])
    assert net.connected == []


def test_only_addresses_on_the_open_internet_are_public():
    inside = """0.0.0.0 10.0.0.1 172.16.0.1 192.168.0.1 100.64.0.1 169.254.0.7 192.0.0.99 224.0.0.1
        255.255.255.255 :: ::1 fe80::1 fec0::1 fc00::1 ff0e::1 ::ffff:10.0.0.1 ::ffff:11.0.0.1
        ::10.0.0.1 64:ff9b::10.0.0.1 2002:a00:1:: 2001::1"""
    assert list(filter(is_public, inside.split())) == []
    assert all(map(is_public, ["11.0.0.1", "2600::1", "64:ff9b::11.0.0.1"]))


async def test_a_private_address_is_reached_when_its_host_is_named(net):
    net.names["site.test"] = [[PRIVATE]]
    assert await get("http://site.test") == await get("http://127.0.0.1", [PRIVATE]) == "hello"


async def test_a_name_that_changes_its_address_gains_nothing(net):
    net.names["site.test"] = [[PRIVATE, PUBLIC], [PRIVATE]]
    net.redirect("/", "/again")
    with pytest.raises(ToolError, match="private address"):
        await get("http://site.test", ["*"])
    assert net.connected == [(PUBLIC, 80)]


@pytest.mark.parametrize(
    "to",
    ["http://other.test", "//other.test", "file:///nothing", "http://in.wild.test", "http://["],
)
async def test_each_redirect_is_checked_afresh(net, to):
    net.names["in.wild.test"] = [[PRIVATE]]
    net.redirect("/", to)
    with pytest.raises(ToolError, match=r"redirects to|private address"):
        await get("http://site.test", ["site.test", "*.wild.test"])
    assert len(net.connected) == 1


async def test_redirects_are_followed_a_few_times_with_no_cookies_or_proxy(net, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://proxy.test:81")
    net.redirect("/", "next")
    net.redirect("/loop", "/loop")

    assert await get("http://site.test") == "hello"
    assert net.connected == [(PUBLIC, 80)] * 2
    assert "Cookie" not in net.requests[1].headers
    with pytest.raises(ToolError, match="more than 5 times"):
        await get("http://site.test/loop")


@pytest.mark.parametrize("kind", ["text/html", "text/html; charset=utf-8"])
async def test_a_page_is_reduced_to_its_main_text_off_the_loop(net, kind, monkeypatch):
    import trafilatura

    extract, threads = trafilatura.extract, []

    def watched(*args, **options):
        threads.append(threading.current_thread())
        return extract(*args, **options)

    monkeypatch.setattr(trafilatura, "extract", watched)
    net.serve("/", body=PAGE.encode(), headers={"Content-Type": kind})
    text = await get("http://site.test")

    assert ARTICLE in text
    assert "(http://site.test/more)" in text
    assert not any(clutter in text for clutter in ("Menu", "track", "Imprint", "<"))
    assert threads and threading.current_thread() not in threads


async def test_other_text_comes_as_it_is_and_the_rest_is_refused(net):
    net.serve("/a", text='{"a": "<é>"}', content_type="application/json", charset="latin-1")
    net.serve("/b", body=b"%PDF", content_type="application/pdf")
    assert await get("http://site.test/a") == '{"a": "<é>"}'
    with pytest.raises(ToolError, match="application/pdf"):
        await get("http://site.test/b")


@pytest.mark.parametrize(
    ("kind", "start", "encoding"),
    [
        ("text/html; charset=windows-1252", "", "cp1252"),
        ("text/html", '<meta charset="iso-8859-1">', "cp1252"),
        ("text/html; charset=no-such-thing", "", "utf-8"),
        ("text/html; charset=hex", "", "utf-8"),
        ("text/html; charset=iso-8859-1", "", "utf-8-sig"),
        ("text/plain", "", "utf-16"),
    ],
)
async def test_a_page_is_decoded_as_a_browser_would(net, kind, start, encoding):
    page = PAGE.replace("<html>", f"<html>{start}").replace("twelve", "€12")
    net.serve("/", body=page.encode(encoding), headers={"Content-Type": kind})
    assert "The café keeps €12 lanterns" in await get("http://site.test")


async def test_https_is_read_only_from_the_host_that_the_certificate_names(
    net, authority, monkeypatch
):
    # aiohttp reads the system's authorities once, when it is imported.
    authority.configure_trust(trusting := ssl.create_default_context())
    monkeypatch.setattr("aiohttp.connector._SSL_CONTEXT_VERIFIED", trusting)
    net.redirect("/", "https://site.test/safe")

    assert await get("http://site.test", ["*"]) == "hello"
    assert [request.secure for request in net.requests] == [False, True]
    with pytest.raises(ConnectionError, match="TLS"):
        await get("https://other.test", ["other.test"])
    assert len(net.requests) == 2


async def test_size_is_limited_after_decompression(net):
    headers = {"Content-Encoding": "gzip", "Content-Type": "text/plain"}
    net.serve("/", body=gzip.compress(b"x" * 100_000), headers=headers)
    assert len(await get("http://site.test", max_bytes=100_000)) == 100_000
    with pytest.raises(ToolError, match="larger than 99,999"):
        await get("http://site.test", max_bytes=99_999)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("http://site.test/busy", "HTTP 503"),
        ("http://site.test/hang", "took more than"),
        ("http://gone.test", "not found"),
        ("https://site.test", "TLS"),
    ],
)
async def test_only_a_named_hosts_failure_is_an_outage(net, url, cause):
    net.serve("/busy", status=503)
    net.names["gone.test"] = [[]]
    timeout = 0.1 if "hang" in url else 30
    with pytest.raises(ConnectionError, match=cause):
        await get(url, ["site.test", "gone.test"], timeout=timeout)
    with pytest.raises(ToolError, match=cause):
        await get(url, ["*"], timeout=timeout)


async def test_a_missing_page_is_the_urls_fault(net):
    net.serve("/", status=404)
    with pytest.raises(ToolError, match="404"):
        await get("http://site.test")


@pytest.mark.parametrize("entry", ["https://site.test", "site.test/a", "a*.test", "a:99999", ""])
def test_a_mistake_in_hosts_is_named(entry):
    with pytest.raises(CallboardError, match="not a host"):
        Hosts([entry])


async def test_without_the_extra_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "trafilatura", None)
    with pytest.raises(CallboardError, match=r"pip install .*web"):
        await get("http://site.test")


@pytest.mark.full
def test_opening_the_tool_prints_no_warning(tmp_path):
    program = """
from callboard import Agent, Team, Tool
agent = Agent("reader", python=lambda x: x, tools=[Tool("http_get", hosts=["site.test"])])
print(Team("t", agents=[agent]).run_sync("x").status)
"""
    ran = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)

    assert (ran.stdout, ran.stderr) == (b"completed\n", b"")


async def test_a_page_reaches_the_model_marked_as_untrusted(tmp_path):
    team = {
        "tools": {"http_get": {"hosts": ["site.test"]}},
        "agents": {"a": {"tools": ["http_get"]}},
    }
    script = in_turn(
        calls(("http_get", {"url": "http://site.test"})), lambda r: r["messages"][-1]["content"]
    )
    async with World(team, script, bus=tmp_path / "store.db") as world:
        output = (await world.run()).output
    assert "hello" in output
    assert "untrusted" in output


SEARXNG = {"provider": "searxng", "url": "http://search.test"}
BRAVE = {"provider": "brave", "url": "http://search.test/search"}
FOUND = [{"title": "A & B", "url": "http://a.test", "snippet": "text"}]


@pytest.mark.parametrize("path", ["/x", "/x/", "/x/search"])
async def test_searxng_is_asked_for_json(net, path):
    hit = '{"title": "A & B", "url": "http://a.test", "content": "text", "score": 1}'
    net.serve("/x/search", text=f'{{"results": [{{"url": null}}, {hit}, {hit}]}}')
    settings = SEARXNG | {"url": f"http://search.test{path}", "max_results": 1}

    assert await search("a&format=csv #+", **settings) == FOUND
    assert sorted(net.requests[0].query.items()) == [("format", "json"), ("q", "a&format=csv #+")]
    assert KEY not in str(net.requests[0].headers)


async def test_brave_gets_its_key_in_a_header(net):
    hit = '{"title": "A &amp; B", "url": "http://a.test", "description": "text"}'
    net.serve("/search", text=f'{{"type": "search", "web": {{"results": [{hit}]}}}}')
    assert await search(**BRAVE, max_results=50) == FOUND
    assert net.requests[0].headers["X-Subscription-Token"] == KEY
    assert dict(net.requests[0].query) == {
        "q": "lanterns",
        "count": "20",
        "text_decorations": "false",
    }

    net.serve("/search", text='{"type": "search"}')
    assert await search(**BRAVE) == []


@pytest.mark.parametrize(
    ("status", "fault"),
    [(401, ToolError), (302, ToolError), (429, ConnectionError), (200, ConnectionError)],
)
async def test_the_key_reaches_no_error_and_no_other_server(net, status, fault):
    net.serve("/search", status=status, reason=KEY, text=KEY, headers={"Location": "//other.test"})
    with pytest.raises(fault) as error:
        await search(**BRAVE)
    assert KEY not in repr(error.value)
    assert len(net.requests) == 1


async def test_searxngs_failures_are_not_taken_for_no_results(net):
    net.serve("/search", text='{"results": [], "unresponsive_engines": [["a", "timeout"]]}')
    with pytest.raises(ConnectionError, match="engines"):
        await search(**SEARXNG)
    net.serve("/search", status=403)
    with pytest.raises(ToolError, match=r"search\.formats"):
        await search(**SEARXNG)


@pytest.mark.parametrize(
    ("settings", "cure"),
    [
        ({"provider": "searxng"}, "`url`"),
        (BRAVE | {"key": ""}, "BRAVE_API_KEY"),
        (BRAVE | {"key": f"{KEY}\nx"}, "one line"),
        (BRAVE | {"api_key_env": KEY}, "`api_key_env`"),
        (BRAVE | {"query": " "}, "1 to 50 words"),
    ],
)
async def test_a_search_that_cannot_work_says_why_before_it_is_sent(net, settings, cure):
    with pytest.raises(CallboardError, match=cure) as error:
        await search(**settings)
    assert KEY not in str(error.value)
    assert net.connected == []


@pytest.mark.parametrize(
    "kind", ["image/png", "image/jpeg", "application/octet-stream", "text/plain"]
)
async def test_an_image_is_a_file_whatever_the_server_calls_it(net, kind):
    net.serve("/a.png", body=PNG, content_type=kind)
    assert await get("http://site.test/a.png") == File(PNG, "image/png", "a.png")


@pytest.mark.full
async def test_a_file_may_be_larger_than_a_page_unless_max_bytes_is_set(net):
    net.serve("/a.pdf", body=(large := PDF + bytes(3 * 2**20)), content_type="application/pdf")
    assert await get("http://site.test/a.pdf") == File(large, name="a.pdf")
    with pytest.raises(ToolError, match="larger than 1,000 bytes"):
        await get("http://site.test/a.pdf", max_bytes=1000)
