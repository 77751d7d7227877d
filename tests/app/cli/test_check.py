import pytest

HEAD = "team: t\nmodels: {default: {local: some/model}}\n"
TEAM = """\
tools:
  refund: {python: desk.py:refund, approval: {by: [checker, human], when: untrusted}}
  orders: {builtin: sql_query, url: "postgresql://ro:hunter2@db:5432/shop?sslmode=require"}
  http_get: {hosts: [example.org]}
  git: {mcp: [git-server, --token, hunter2, --repo, .], allow: [log], env: {A: hunter2}}
  crm: {mcp: "https://crm.example/hunter2/mcp", headers: {X-Key: hunter2}, effect: read}
agents:
  boss: {tools: [http_get], delegates: [deputy]}
  deputy: {tools: [orders], delegates: [boss], fallback: [clerk]}
  clerk: {tools: [refund, ask_human]}
  checker: {tools: [git, crm]}
flows: {main: boss}
"""


def test_the_matrix_shows_who_reaches_what_and_no_secret(cli):
    cli.write("team.yaml", HEAD + TEAM)
    shown, as_json = cli("check", "--permissions"), cli("check", "--permissions", "--json")

    rows = [line.split() for line in shown.out.splitlines()]
    assert rows[:3] == [
        ["tool", "effect", "boss", "deputy", "clerk", "checker"],
        ["refund", "once", "via", "via", "ask", "-"],
        ["orders", "read", "via", "yes", "-", "-"],
    ]
    assert "checker, then human, when untrusted" in shown.out
    agents, tools = (as_json.json["permissions"][key] for key in ("agents", "tools"))
    assert agents["boss"]["through_delegates"]["refund"] == ["deputy", "clerk"]
    assert agents["checker"]["approves"] == ["refund"]
    assert tools["orders"]["resources"] == {"database": ["postgresql://ro:***@db:5432/shop"]}
    assert tools["crm"]["resources"]["server"] == ["https://crm.example"]
    assert "hunter2" not in repr([shown, as_json])


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://u:hun@ter2/?x@db/shop",
        "postgresql://db/shop?user=u&password=hun@ter2",
        "postgresql://db/shop?password=hunter2",
        "host=db password=hunter2",
    ],
)
def test_no_way_of_writing_a_password_shows_it(cli, url):
    cli.write("team.yaml", HEAD + f"tools: {{sql_query: {{url: '{url}'}}}}\nagents: {{a: }}")
    ran = cli("check", "--permissions")

    assert "database" in ran.out and "hun" not in ran.out and "ter2" not in ran.out


@pytest.mark.parametrize(
    ("tool", "says"),
    [
        ("mcp: uvx a-server", "command as a list"),
        ("mcp: []", "command is empty"),
        ("mcp: [server, 80]", "numbers in quotes"),
        ("mcp: [server], python: desk.py:same", "both `python` and `mcp`"),
        ("mcp: [server], headers: {A: b}", "takes `env`"),
        ("mcp: [server], allow: []", "`allow` is empty"),
        ("mcp: [server], allow: [read_ref]", "two things called 'read_ref'"),
        ("mcp: [server], roots: [a]", "`roots` is only for"),
        ("mcp: [server], env: [KEY=hunter2]", "mapping"),
        ("mcp: [server], retries: 1", "never retried"),
        ("mcp: 'http://a/mcp', env: {A: b}", "takes `headers`"),
        ("mcp: 'http://a/mcp', headers: {A: \"hunter2\\n\"}", "one line"),
        ("python: desk.py:same, allow: [a]", "only for an `mcp` server"),
        ("builtin: ask_human, approval: human", "takes no `approval`"),
        ("builtin: web_search, provider: searxng", "needs `url`"),
        ("builtin: web_search, provider: brave, api_key_env: hunter2-x", "not the key"),
        ("builtin: http_get, hosts: ['https://a.example/x']", "host"),
        ("builtin: recall, collection: My Notes", "a-z"),
        ("builtin: recall, collection: task, notes: notes", "Give the `collection` a name"),
        ("builtin: recall, collection: c, embeddings: {name: a, local: b}", "not both"),
    ],
)
def test_a_mistake_in_a_tools_settings_is_found_without_starting_it(cli, tool, says):
    cli.write("team.yaml", HEAD + f"tools: {{it: {{{tool}}}}}\nagents: {{a: {{tools: [it]}}}}")
    ran = cli("check")

    assert (ran.code, "team.yaml:" in ran.err, "hunter2" in ran.err) == (2, True, False)
    assert says in ran.err


IGNORED = """\
team: t
tools: {spare: {builtin: read_ref}}
agents:
  same: {python: desk.py:same, max_steps: 3}
"""


def test_check_lists_ignored_settings_and_unused_entries_once_each(cli):
    cli.write("team.yaml", IGNORED)
    ran = cli("check", "--json")

    assert [(each["line"], each["severity"]) for each in ran.json["warnings"]] == [
        (4, "warning"),
        (2, "warning"),
    ]
    assert (ran.code, ran.err.count("`max_steps`")) == (0, 1)


def test_an_ignored_setting_is_told_to_whoever_runs_the_team_and_not_to_who_looks(cli):
    cli.write("team.yaml", IGNORED)
    looked, ran = cli("tasks"), cli("run", "hi", "--json")

    assert (ran.json["output"], ran.err.count("team.yaml:4: `max_steps`")) == ("hi", 1)
    assert "spare" not in ran.err
    assert "max_steps" not in looked.err


PROMPTED = """\
team: t
models: {default: {local: "${MODEL:-m}"}}
tools:
  same: {python: desk.py:same, effect: read, description: "For ${IN_TOOL:-}."}
agents:
  a:
    instructions: "Use ${SECRET}, $${ESCAPED} and ${TESTED:+text}."
    description: "${IN_DESCRIPTION:-}"
    tools: [same]
    output: {type: object, properties: {score: {type: integer}}}
flows:
  main:
    - {agent: a, input: {deep: ["${IN_INPUT:-}"]}}
    - {route: "1", cases: {value: {gate: blocking, when: "a.scroe > ${LIMIT:-1}"}}}
"""


def test_variables_in_prompts_and_misspelt_fields_are_warnings(cli, monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    cli.write("team.yaml", PROMPTED)

    ran = cli("check", "--json")

    assert ran.code == 0
    assert [(each["line"], each["cause"].split()[0]) for each in ran.json["warnings"]] == [
        (4, "${IN_TOOL}"),
        (7, "${SECRET}"),
        (8, "${IN_DESCRIPTION}"),
        (13, "${IN_INPUT}"),
        (14, "`a`"),
    ]
    assert "write $${SECRET}, or move it to `instructions: {file: prompt.md}`" in ran.err
    assert "hunter2" not in ran.out + ran.err
