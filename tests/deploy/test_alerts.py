"""deploy/prometheus/alerts.yml, evaluated by promtool."""

import json
import subprocess

import pytest
from ruamel.yaml import YAML

from support.deployment import ALERTS, program

pytestmark = pytest.mark.full

FAILED = 'callboard_tasks_total{flow="main",status="failed",replica="a"}'
COMPLETED = 'callboard_tasks_total{flow="main",status="completed",replica="b"}'
COST = 'callboard_cost_usd_total{agent="writer",replica="a"}'
DEAD = 'callboard_dead_letters{actor="router"}'
BREAKER = 'callboard_breaker_state{breaker="model:default"}'
PROBLEM = 'callboard_problem{kind="key_refused",subject="model:default"}'
# A sample a minute, in promtool's notation, up to minute 300.
WELL = {
    'up{job="callboard"}': "1x300",
    'callboard_replicas{actor="writer"}': "1x299 0",  # being restarted
    'callboard_queue_depth{actor="writer"}': "0x295 500x4",  # a burst
    FAILED: "0+1x300",
    COMPLETED: "0+99x300",
    BREAKER: "0x298 2 2",
    PROBLEM: "_x299 1 1",  # only just begun
    DEAD: "0x100 3x199",  # long ago
    "callboard_waiting_approvals": "1x200 0 1x98",
    COST: "500+0.1x280 0+0.1x19",  # a counter that starts again
}
TROUBLE = [
    ("CallboardGatewayDown", 'up{job="callboard"}', "1x295 0x4"),
    ("CallboardProblem", PROBLEM, "_x295 1x4"),
    ("CallboardActorDown", 'callboard_replicas{actor="writer"}', "1x295 0x4"),
    ("CallboardQueueBacklog", 'callboard_queue_depth{actor="writer"}', "0x280 500x19"),
    ("CallboardTasksFailing", FAILED, "0+20x300"),
    ("CallboardBreakerOpen", BREAKER, "0x292 2 2 1 2 2 1 2 2"),
    ("CallboardDeadLetters", DEAD, "3x295 4x4"),
    ("CallboardDeadLetters", DEAD, "_x299 1 1"),
    ("CallboardApprovalsWaiting", "callboard_waiting_approvals", "1x300"),
    ("CallboardSpendHigh", COST, "0+1x300"),
]


def promtool(*arguments):
    ran = subprocess.run([program("promtool"), *arguments], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr


def case(series, alert=None):
    firing = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "300m",
        "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
    }
    samples = [{"series": name, "values": values} for name, values in series.items()]
    return {"interval": "1m", "input_series": samples, "promql_expr_test": [firing]}


def test_each_alert_fires_for_its_own_trouble_and_none_for_a_team_that_is_well(tmp_path):
    cases = [case(WELL), *(case(WELL | {name: values}, alert) for alert, name, values in TROUBLE)]
    (tmp_path / "cases.yml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": cases}))

    promtool("check", "rules", ALERTS)
    promtool("test", "rules", tmp_path / "cases.yml")

    (group,) = YAML(typ="safe").load(ALERTS)["groups"]
    assert {rule["alert"] for rule in group["rules"]} == {alert for alert, *_ in TROUBLE}
