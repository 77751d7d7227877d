"""The table of built-in tools."""

from callboard.actors.tools import agent_handled, files
from callboard.actors.tools.base import ToolKind
from callboard.actors.tools.memory import tools as memory
from callboard.actors.tools.sandbox import tool as sandbox
from callboard.actors.tools.sql import tool as sql
from callboard.actors.tools.web import tools as web

BUILTINS: dict[str, ToolKind] = {
    "read_file": files.READ_FILE,
    "list_files": files.LIST_FILES,
    "write_file": files.WRITE_FILE,
    "http_get": web.HTTP_GET,
    "web_search": web.WEB_SEARCH,
    "sql_query": sql.SQL_QUERY,
    "run_python": sandbox.RUN_PYTHON,
    "recall": memory.RECALL,
    "remember": memory.REMEMBER,
    "read_ref": agent_handled.READ_REF,
    "ask_human": agent_handled.ASK_HUMAN,
}
