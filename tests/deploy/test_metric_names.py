"""The metrics that the manual and the autoscalers name are the ones that the services have."""

import re
from unittest import mock

from prometheus_client import CollectorRegistry, generate_latest

from kvrelay.gateway.metrics import GatewayMetrics
from kvrelay.rpc.calls import Calls
from kvrelay.worker.metrics import WorkerMetrics
from tests.deploy.containers import KUBERNETES, ROOT


def exposed():
    registry = CollectorRegistry()
    Calls("any", 1, registry)
    GatewayMetrics(registry)
    WorkerMetrics(mock.MagicMock, registry)
    names = re.findall(r"^# TYPE (\w+)", generate_latest(registry).decode(), re.MULTILINE)
    return {name for name in names if not name.endswith("_created")}


def named_in(path):
    return set(re.findall(r"\bkvrelay_\w+", path.read_text()))


def test_the_manual_lists_every_metric_and_no_other():
    assert named_in(ROOT / "docs" / "operations.md") == exposed()


def test_the_autoscalers_use_metrics_that_exist():
    used = named_in(KUBERNETES / "components" / "queue-autoscaling" / "kustomization.yaml")
    assert used
    assert used <= exposed()
