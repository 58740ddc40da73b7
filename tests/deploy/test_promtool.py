"""Prometheus's own tool reads the alert rules and the dashboard's queries."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.deploy.monitoring import MONITORING, alerts, dashboard_queries

pytestmark = pytest.mark.slow


@pytest.fixture
def promtool():
    program = shutil.which("promtool") or shutil.which("promtool", path=Path(sys.executable).parent)
    if not program:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("promtool is not installed; `make test-slow` fetches it where there is apt")

    def run(*arguments):
        done = subprocess.run([program, *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def test_each_alert_fires_when_it_should_and_only_then(promtool):
    cases = MONITORING / "alerts.test.yaml"
    promtool("check", "rules", MONITORING / "alerts.yaml")
    promtool("test", "rules", cases)
    tests = yaml.safe_load(cases.read_text())["tests"]
    fired = {c["alertname"] for test in tests for c in test["alert_rule_test"] if c["exp_alerts"]}
    assert fired == {rule["alert"] for rule in alerts()}


def test_the_dashboards_queries_are_promql(promtool, tmp_path):
    rules = [{"record": f"query_{n}", "expr": query} for n, query in enumerate(dashboard_queries())]
    file = tmp_path / "rules.yaml"
    file.write_text(yaml.safe_dump({"groups": [{"name": "dashboard", "rules": rules}]}))
    assert f"SUCCESS: {len(rules)} rules" in promtool("check", "rules", file)
