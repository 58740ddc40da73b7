"""The report of benchmarks/schemas.py."""

import json
import sys

from benchmarks import schemas as benchmark
from tests.support.schemas import (
    SET,
    TEXT,
    WHOLE,
    record,
)


def test_the_benchmark_counts_refusals_and_invalid_answers(tmp_path, monkeypatch, capsys):
    for name, schema in enumerate([WHOLE, record("a", a=SET), TEXT]):
        (tmp_path / f"{name}.json").write_text(json.dumps(schema))
    (tmp_path / "3.json").write_text(json.dumps({"type": [], "nullable": True}))
    monkeypatch.setattr(sys, "argv", ["schemas", str(tmp_path), "--count=4", "--answers=2"])
    benchmark.main()
    report = capsys.readouterr().out
    assert "accepted: 3 of 4" in report
    assert "1  the JSON Schema cannot be used: uniqueItems" in report
    assert "6 finished, 4 valid" in report
