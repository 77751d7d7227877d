"""deploy/nats/cluster.conf as it stands, on three real nodes, with throwaway certificates."""

import json
import shutil
import socket
import ssl
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import trustme

from support.cli import Cli
from support.deployment import (
    DEPLOY,
    answers,
    keys,
    loopback,
    program,
    start_actors,
    start_as,
    start_nats,
)
from support.model_server import ModelServer
from support.processes import Process, Site, until
from support.servers import free_port

pytestmark = [pytest.mark.full, pytest.mark.xdist_group("cluster"), pytest.mark.timeout(300)]


def write_certificates(folder):
    folder.mkdir()
    authorities = {"server": trustme.CA(), "route": trustme.CA()}
    for name, authority in authorities.items():
        issued = authority.issue_cert("127.0.0.1")
        authority.cert_pem.write_to_path(folder / f"{name}-ca.crt")
        issued.cert_chain_pems[0].write_to_path(folder / f"{name}.crt")
        issued.private_key_pem.write_to_path(folder / f"{name}.key")


def page(node, name):
    with loopback.open(f"http://{node['MONITOR_LISTEN']}/{name}", timeout=10) as response:
        return json.load(response)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    ports = ("CLIENT_LISTEN", "ROUTE_LISTEN", "MONITOR_LISTEN")
    nodes = [{name: f"127.0.0.1:{free_port()}" for name in ports} for _ in range(3)]
    routes = json.dumps([f"nats://{node['ROUTE_LISTEN']}" for node in nodes])
    bus = ",".join(f"tls://{node['CLIENT_LISTEN']}" for node in nodes)
    write_certificates(folder / "tls")
    with ExitStack() as stack, ModelServer() as model, Site(folder / "team", model.url) as site:
        site.write(["clerk"], bus=bus)
        (site.folder / ".env").write_text(f"CALLBOARD_NATS_CA={folder}/tls/server-ca.crt\n")
        keys(site, "export", "out")
        shutil.copy(site.folder / "out/nats-users.conf", folder)
        shutil.copy(DEPLOY / "nats/cluster.conf", folder)
        servers = {}
        for number, node in enumerate(nodes):
            name = f"node{number}"
            node |= {"NODE_NAME": name, "STORE_DIR": str(folder / name), "ROUTES": routes}
            servers[name] = start_nats(stack, folder, "cluster.conf", node)
        until(lambda: all(answers(f"http://{n['MONITOR_LISTEN']}/healthz") for n in nodes))
        yield SimpleNamespace(site=site, nodes=nodes, servers=servers, tls=folder / "tls")


def test_a_client_that_does_not_trust_the_authority_gets_a_clear_error(cluster, monkeypatch):
    monkeypatch.setenv("CALLBOARD_NATS_CA", str(cluster.tls / "route-ca.crt"))

    ran = Cli(cluster.site.folder)("tasks")

    assert ran.code == 2 and "certificate verify failed" in ran.err


@pytest.mark.parametrize("certificate", ["route", "server", None])
def test_only_a_route_certificate_is_heard_on_the_route_port(cluster, certificate):
    context = ssl.create_default_context(cafile=cluster.tls / "route-ca.crt")
    if certificate:
        context.load_cert_chain(*(cluster.tls / f"{certificate}.{end}" for end in ("crt", "key")))
    host, port = cluster.nodes[-1]["ROUTE_LISTEN"].split(":")

    try:
        with (
            socket.create_connection((host, int(port)), timeout=30) as plain,
            context.wrap_socket(plain, server_hostname=host) as route,
        ):
            greeting = route.recv(4)
    except (ssl.SSLError, ConnectionError):
        greeting = b""

    assert greeting == (b"INFO" if certificate == "route" else b"")


def test_actors_with_their_own_permissions_work_over_tls_and_outlast_a_node(cluster):
    site, nodes = cluster.site, cluster.nodes
    keys(site, "provision")
    start_actors(site, ["router", "watchdog", "clerk"])

    def run(text):
        return start_as(site, "operator", "submit", text, "--wait", "--json").result()["output"]

    def streams(node):
        (account,) = page(node, "jsz?streams=true&config=true")["account_details"]
        return {each["name"]: each for each in account["stream_detail"]}

    assert run("before") == "clerk(before)"
    assert {each["config"]["num_replicas"] for each in streams(nodes[0]).values()} == {3}
    for node in nodes:
        settings = page(node, "varz")
        assert settings["tls_required"] and settings["jetstream"]["config"]["sync_always"]

    leader = streams(nodes[0])[f"callboard-{site.name}-journal-router"]["cluster"]["leader"]
    cluster.servers[leader].kill()

    assert run("after") == "clerk(after)"
    assert start_as(site, "operator", "verify", "--json").result()["ok"]
    node = Process([program("node-client"), site.name, "n", "from node"], site.folder, site.env)
    try:
        assert node.result()["output"] == "clerk(from node)"
    finally:
        node.kill()
