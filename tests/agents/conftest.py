from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from kvrelay.prompt.assets import write_assets
from kvrelay.prompt.prompter import Prompter
from tests.agents.dialects import Speaker
from tests.support import agent_task
from tests.support.cluster import PATIENT, Cluster


@pytest.fixture(scope="package")
def granite(exported, tmp_path_factory):
    """One prefill and two decode workers of a real model that calls tools."""
    path = exported(agent_task.MODEL).path
    with Cluster(path, tmp_path_factory.mktemp("granite")) as cluster:
        yield cluster.start(decode=2, gateway_flags=PATIENT, timeout=300)


@pytest.fixture
def real_speaker(tmp_path):
    """A published model's tokenizer and template, without its weights."""

    def real_speaker(model):
        source = Path(snapshot_download(model, allow_patterns=["*.json", "*.jinja"]))
        write_assets(source, tmp_path)
        reference = AutoTokenizer.from_pretrained(source)
        return Speaker(Prompter(tmp_path, context=10**5, vocab_size=len(reference)), reference)

    return real_speaker
