import sys

from callboard import Team

result = Team.load().run_sync("go", id=sys.argv[1], flow="account", deps={"account": "ada's"})
assert result.status == "completed", result
