import asyncio
import sqlite3
import sys
import traceback
from contextlib import closing

import pytest

from callboard.actors.context import Context
from callboard.actors.definition import Definition
from callboard.actors.toolbox import Toolbox
from callboard.actors.tools.sql.base import MAX_VALUE_CHARACTERS
from callboard.bus.address import open_bus
from callboard.contracts.errors import CallboardError, ToolError
from callboard.contracts.team import TeamSpec
from support.model_server import calls
from support.postgres import PASSWORD, Postgres, execute, postgres, postgres_url  # noqa: F401
from support.world import World, in_turn, tool_results, until

SHOP = """
CREATE TABLE orders (id integer PRIMARY KEY, item text);
INSERT INTO orders VALUES (1, 'lantern'), (2, 'kettle'), (3, '50% off :name');
CREATE VIEW "Big Orders" AS SELECT id FROM orders;
"""
ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) "


async def opened(base, url, env=None, **settings):
    spec = TeamSpec(team="t", agents={"a": {}}, tools={"sql_query": {"url": url, **settings}})
    (tool,) = await Toolbox(Definition(spec, base, env or {})).open("sql_query")
    return tool


class Shop:
    def __init__(self, base, url):
        self.base, self.url = base, url

    async def query(self, sql, **settings):
        tool = await opened(self.base, self.url, **settings)
        return await tool.run({"sql": sql}, Context("t1"))

    async def rows(self, sql):
        return (await self.query(sql))["rows"]


class SqliteShop(Shop):
    dialect = "SQLite"

    def execute(self, sql):
        with closing(sqlite3.connect(self.base / self.url, timeout=0)) as connection:
            connection.executescript(sql)

    def is_being_read(self):
        try:
            self.execute("BEGIN EXCLUSIVE; COMMIT")
        except sqlite3.OperationalError:
            return True
        return False


class PostgresShop(Shop):
    dialect = "PostgreSQL"

    def execute(self, sql):
        return execute(self.url, sql)

    def is_being_read(self):
        return self.execute(
            "SELECT 1 FROM pg_stat_activity WHERE application_name = 'callboard' "
            "AND datname = current_database() AND query LIKE 'FETCH%'"
        )


@pytest.fixture
def lite(tmp_path):
    shop = SqliteShop(tmp_path, "my shop #1.db")
    shop.execute(SHOP)
    return shop


@pytest.fixture
def pg(tmp_path, request):
    shop = PostgresShop(tmp_path, request.getfixturevalue("postgres_url"))
    shop.execute(SHOP + "CREATE SEQUENCE counter;")
    return shop


@pytest.fixture(params=["lite", pytest.param("pg", marks=pytest.mark.full)])
def shop(request):
    return request.getfixturevalue(request.param)


async def test_a_query_gives_its_columns_and_rows_in_order(shop):
    result = await shop.query("SELECT id, item, NULL AS id FROM orders WHERE id < 3 ORDER BY 2;\n")
    assert result == {
        "columns": ["id", "item", "id"],
        "rows": [[2, "kettle", None], [1, "lantern", None]],
    }


async def test_the_model_is_told_the_dialect_and_the_tables(shop):
    description = (await opened(shop.base, shop.url)).description
    assert shop.dialect in description
    assert "orders(id INTEGER, item TEXT)" in description
    assert '"Big Orders"(id INTEGER)' in description


async def test_what_looks_like_a_placeholder_stays_text(shop):
    sql = "SELECT id % 2, '%s %(a)s ? $1; ü' FROM orders WHERE item LIKE '%% off :name' -- why"
    assert await shop.rows(sql) == [[1, "%s %(a)s ? $1; ü"]]


@pytest.mark.parametrize(
    "sql",
    [
        "DELETE FROM orders",
        "UPDATE orders SET item = 'x' RETURNING id",
        "WITH gone AS (DELETE FROM orders RETURNING id) SELECT * FROM gone",
        "DROP TABLE orders CASCADE",
        "CREATE TEMP TABLE t AS SELECT 1",
        "SELECT 1; DELETE FROM orders",
        "SELECT 1; COMMIT; BEGIN READ WRITE; DELETE FROM orders; COMMIT",
        "SELECT 1\0; DELETE FROM orders",
        "COMMIT",
        "SELECT nothing FROM orders",
        "SELECT $1",
        "",
    ],
)
async def test_anything_but_one_good_query_is_refused_and_changes_nothing(shop, sql):
    before = await shop.rows("SELECT * FROM orders")
    with pytest.raises(ToolError):
        await shop.query(sql)
    assert await shop.rows("SELECT * FROM orders") == before


@pytest.mark.parametrize(
    "sql",
    [
        "ATTACH '{base}/other.db' AS other",
        "VACUUM INTO '{base}/other.db'",
        "PRAGMA query_only = OFF",
        "PRAGMA journal_mode = WAL",
        "PRAGMA soft_heap_limit = 0",
        "SELECT * FROM pragma_database_list",
        "SELECT load_extension('{base}/other')",
        "SELECT zeroblob(100000000)",
    ],
)
async def test_sqlite_reaches_no_other_file_and_no_setting(lite, sql):
    before = {path: path.read_bytes() for path in lite.base.iterdir()}
    with pytest.raises(ToolError):
        await lite.query(sql.format(base=lite.base))
    assert {path: path.read_bytes() for path in lite.base.iterdir()} == before


async def test_sqlite_still_offers_its_catalog_json_and_full_text_search(lite):
    lite.execute(
        "PRAGMA journal_mode = WAL; CREATE VIRTUAL TABLE docs USING fts5(body);"
        "INSERT INTO docs VALUES ('red kettle'); CREATE VIEW broken AS SELECT * FROM gone"
    )
    assert await lite.rows("SELECT body FROM docs WHERE docs MATCH 'red'") == [["red kettle"]]
    assert await lite.rows("SELECT value FROM json_each('[7]')") == [[7]]
    assert await lite.rows("SELECT name FROM pragma_table_info('orders')") == [["id"], ["item"]]
    assert await lite.rows("SELECT x'00ff', 9e999") == [["\\x00ff", "inf"]]


@pytest.mark.full
@pytest.mark.parametrize(
    "sql",
    [
        "SELECT nextval('counter')",
        "SELECT set_config('transaction_read_only', 'off', true), nextval('counter')",
        "SELECT set_config('transaction_read_only', NULL, true), nextval('counter')",
        "SELECT * FROM orders FOR UPDATE",
        "SELECT * INTO copied FROM orders",
        "SET TRANSACTION READ WRITE",
        "COPY orders TO STDOUT",
        "DO $$ BEGIN PERFORM nextval('counter'); END $$",
    ],
)
async def test_not_even_a_superuser_leaves_the_read_only_transaction(pg, sql):
    with pytest.raises(ToolError):
        await pg.query(sql)
    assert pg.execute("SELECT is_called FROM counter") == [(False,)]


@pytest.mark.full
async def test_nothing_of_one_call_s_session_outlives_it(pg):
    tool = await opened(pg.base, pg.url)
    change = "SELECT set_config('search_path', 'nowhere', false), pg_advisory_lock(1)"
    await tool.run({"sql": change}, Context("t1"))

    result = await tool.run({"sql": "SELECT count(*) FROM orders"}, Context("t2"))
    assert result["rows"] == [[3]]
    await until(lambda: not pg.execute("SELECT 1 FROM pg_locks WHERE locktype = 'advisory'"))


@pytest.mark.full
async def test_postgresql_s_values_arrive_as_json_without_loss(pg):
    sql = (
        "SELECT 19.99, 12345678901234567890.01, 'NaN'::numeric, true, "
        "date '2026-01-02', 'infinity'::date, ARRAY[1, 2], '\\x00ff'::bytea"
    )
    assert await pg.rows(sql) == [
        [
            19.99,
            "12345678901234567890.01",
            "NaN",
            True,
            "2026-01-02",
            "infinity",
            "{1,2}",
            "\\x00ff",
        ]
    ]


async def test_an_endless_result_is_cut_and_says_so(shop):
    result = await shop.query(ENDLESS + "SELECT i FROM n", max_rows=3)
    assert result["rows"] == [[1], [2], [3]]
    assert "more than these 3 rows" in result["cut"]
    assert "cut" not in await shop.query("SELECT id FROM orders", max_rows=3)


async def test_long_values_and_large_results_are_cut_and_say_so(shop):
    result = await shop.query(f"{ENDLESS} SELECT '{'x' * 20_000}' FROM n")
    assert result["rows"] == [["x" * MAX_VALUE_CHARACTERS + "…"]] * 19
    assert "Values were cut" in result["cut"]
    assert "Only 19 rows fit" in result["cut"]


@pytest.mark.full
async def test_a_query_past_its_time_limit_is_stopped_in_the_database(shop):
    with pytest.raises(ToolError, match=r"limit of 0\.8 s") as raised:
        await shop.query(ENDLESS + "SELECT count(*) FROM orders, n", timeout=1)
    assert raised.value.code == "timeout"
    await until(lambda: not shop.is_being_read())


async def test_cancelling_stops_the_query_in_the_database(shop):
    tool = await opened(shop.base, shop.url, timeout="1h")
    sql = ENDLESS + "SELECT count(*) FROM orders, n"
    running = asyncio.create_task(tool.run({"sql": sql}, Context("t1")))
    await until(shop.is_being_read)

    running.cancel()

    await until(lambda: not shop.is_being_read())
    assert running.cancelled()


async def test_a_file_that_has_gone_is_an_outage_and_is_not_made_again(lite):
    tool = await opened(lite.base, f"sqlite:///{lite.url}")
    (lite.base / lite.url).unlink()
    with pytest.raises(ConnectionError):
        await tool.run({"sql": "SELECT 1"}, Context("t1"))
    assert list(lite.base.iterdir()) == []


@pytest.mark.full
async def test_a_server_that_has_gone_is_an_outage(tmp_path):
    with Postgres() as server:
        tool = await opened(tmp_path, server.url())
        server.kill()
        with pytest.raises(ConnectionError, match="Cannot connect") as raised:
            await tool.run({"sql": "SELECT 1"}, Context("t1"))
    assert PASSWORD not in "".join(traceback.format_exception(raised.value))


@pytest.mark.full
async def test_a_wrong_password_is_named_and_not_shown(pg):
    with pytest.raises(CallboardError, match="authentication failed") as raised:
        await opened(pg.base, pg.url.replace(PASSWORD, PASSWORD[::-1]))
    assert PASSWORD[::-1] not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    ("url", "says"),
    [
        ("mysql://me:hunter2@127.0.0.1/shop", "only SQLite and PostgreSQL"),
        ("postgresql://me:a@hunter2@127.0.0.1/shop", "%40"),
        ("postgresql://me:hunter2/a@127.0.0.1/shop", "%2F"),
        ("postgresql://me:hunter2%zz@127.0.0.1/shop", "%25"),
        ("host=127.0.0.1 password=hunter2", "neither a file"),
        ("missing.db", "finds no database"),
        ("notes.txt", "not a database"),
    ],
)
async def test_an_unusable_url_is_explained_without_its_password(tmp_path, url, says):
    (tmp_path / "notes.txt").write_text("Not a database. " * 20)
    with pytest.raises(CallboardError, match=says) as raised:
        await opened(tmp_path, url)
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("url", [".callboard/memory.db", "link.db", "home/memory.db", "bus.db"])
async def test_the_team_s_own_store_is_refused_wherever_it_is(tmp_path, url):
    for folder in (".callboard", "home"):
        (tmp_path / folder).mkdir()
        SqliteShop(tmp_path / folder, "memory.db").execute(SHOP)
    (tmp_path / "link.db").symlink_to(tmp_path / ".callboard/memory.db")
    await (await open_bus(str(tmp_path / "bus.db"), "t", "test", patient=False)).close()
    with pytest.raises(CallboardError, match="own store"):
        await opened(tmp_path, url, {"CALLBOARD_HOME": str(tmp_path / "home")})


async def test_without_the_extra_the_error_says_how_to_get_it(lite, monkeypatch):
    monkeypatch.setitem(sys.modules, "sqlalchemy", None)
    with pytest.raises(CallboardError, match=r"\[sql\]"):
        await opened(lite.base, lite.url)


async def test_an_agent_reads_a_refusal_and_then_an_answer(lite):
    team = {"tools": {"sql_query": {"url": lite.url}}, "agents": {"a": {"tools": ["sql_query"]}}}
    script = in_turn(
        calls(("sql_query", {"sql": "DELETE FROM orders"})),
        calls(("sql_query", {"sql": "SELECT item FROM orders WHERE id = 2"})),
        lambda request: "\n".join(tool_results(request)),
    )
    async with World(team, script, base=lite.base) as world:
        result = await world.run()
    assert "cannot change anything" in result.output
    assert "kettle" in result.output
