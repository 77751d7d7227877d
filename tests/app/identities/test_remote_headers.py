from support.cli import Cli

TEAM = """
team: shop
agents:
  legal: {a2a: "https://legal.example.org", headers: {Authorization: "Bearer ${LEGAL_TOKEN}"}}
  tax: {a2a: "https://tax.example.org", fallback: legal}
flows: {main: tax}
"""


def test_only_a_remote_agents_own_process_gets_the_variables_of_its_headers(tmp_path):
    (cli := Cli(tmp_path)).write("team.yaml", TEAM)
    cli.write(".env", "LEGAL_TOKEN=secret-legal")

    assert cli("keys", "export", "out").code == 0

    files = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert [path for path in files if b"secret-legal" in path.read_bytes()] == [
        tmp_path / "out/legal/.env"
    ]
