"""Changed copies of the tiny models, and their comparison with transformers."""

import json
import random
import re
import resource
import shutil
from contextlib import contextmanager

from benchmarks.logits import prompt_logits
from kvrelay.core.bundle import BackendName
from kvrelay.core.job import Prompt
from kvrelay.engine.engine import Engine
from kvrelay.export.exporter import export_bundle
from kvrelay.hub.options import ExportOptions
from kvrelay.prompt.prompter import Prompter
from tests.support.reference import (
    load_reference,
    mean_kl,
    noise_image,
    processed,
    question,
    reference_logits,
)

MOST_KL = {"eager": 1e-5, "exported": 1e-5, "executorch": 0.01}
# Float16 KV moves a router's scores by about 1 in 1,000, which changes its choice for a few tokens
# in 2,000. Their KL is up to a million times the rest's, so float32's limit can spare this share.
REROUTED = 0.005
IDS = tuple(random.Random(0).choices(range(10, 500), k=300))
LONG_IDS = tuple(random.Random(0).choices(range(10, 500), k=2040))
ONE_IMAGE = question("What is this?", noise_image(0))
# In the tiny Qwens, 2,000 positions: a wide picture, a tall one, and text before and after each.
LONG_CHAT = question(
    "The river carried a small boat past the old mill. " * 43,
    *("Compare", noise_image(1, (330, 75)), "with a tall one. " * 30, noise_image(2, (40, 300))),
)


def copy_with(model, folder, changes=None, file="config.json"):
    """`changes` are keyed by dotted paths into a JSON file of the copy."""
    shutil.copytree(model, folder)
    change_json(folder / file, changes or {})
    return folder


def change_json(path, changes):
    fields = json.loads(path.read_text())
    for dotted, value in changes.items():
        *parents, name = dotted.split(".")
        parent = fields
        for each in parents:
            parent = parent[each]
        parent[name] = value
    path.write_text(json.dumps(fields))


def export(model, out, backend="eager", **options):
    return export_bundle(str(model), out, ExportOptions(BackendName(backend), **options))


def text_kl(bundle, model, ids=IDS, spared=0.0):
    expected = reference_logits(load_reference(model), ids)
    return mean_kl(expected, prompt_logits(Engine.load(bundle), Prompt(ids)), spared)


def chat_kl(bundle, model, chat=ONE_IMAGE, spared=0.0):
    engine = Engine.load(bundle)
    prompt = Prompter.from_bundle(engine.bundle).prompt(chat)
    ids, image_inputs = processed(model, chat)
    assert prompt.token_ids == ids
    expected = reference_logits(load_reference(model), ids, **image_inputs)
    return mean_kl(expected, prompt_logits(engine, prompt), spared)


@contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def wrapped(name):
    """As DDP, torch.compile, FSDP and activation checkpointing leave a tensor's name."""
    inner = r"\g<0>_fsdp_wrapped_module._checkpoint_wrapped_module."
    name = re.sub(r"layers\.\d+\.", inner, name).replace(".mlp.", ".mlp._orig_mod.")
    return f"module._orig_mod.{name}"
