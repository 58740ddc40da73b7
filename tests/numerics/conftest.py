import json
from pathlib import Path

import pytest
from filelock import FileLock

from kvrelay.backends.base import ROUNDING
from kvrelay.engine.self_test import KNOWN_ANSWERS
from tests.encoders.conftest import encoder_of

__all__ = ["encoder_of"]

RECORDED = Path(__file__).with_name("digests.json")


@pytest.fixture(scope="session")
def case_of(scratch, model_of, encoder_of):
    from tests.numerics.bundles import prepared

    def case_of(name):
        (folder := scratch / "numerics").mkdir(exist_ok=True)
        with FileLock(scratch / "numerics.lock"):
            return prepared(name, folder, model_of, encoder_of)

    return case_of


@pytest.fixture(scope="session")
def recorded():
    """Each case's digests. `KVRELAY_RECORD=1 pytest -k record tests/numerics` writes them."""
    return json.loads(RECORDED.read_bytes())[f"kernels-{ROUNDING}"]


@pytest.fixture
def assert_recorded(case_of, recorded, tmp_path):
    """Have another process compute some cases. `run` gives what a module prints."""

    def assert_recorded(run, names, instruction_set):
        (cases := tmp_path / "cases.json").write_text(json.dumps({it: case_of(it) for it in names}))
        found = json.loads(run("tests.numerics.digests", str(cases)))
        assert found["instruction set"] == instruction_set
        assert found["known answers"] == {name: it[0] for name, it in KNOWN_ANSWERS.items()}
        assert found["digests"] == {name: recorded[name] for name in names}

    return assert_recorded
