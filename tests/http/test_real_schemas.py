"""A real model's constrained answers, judged by jsonschema, with and without a worker's death."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from tests.support.cluster import PATIENT, Cluster, wait_until
from tests.support.openai_sdk import open_sdk

pytestmark = pytest.mark.slow


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


WORD = {"type": "string", "maxLength": 12}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMAS = [
    record(name=WORD, age={"type": "integer", "minimum": 1, "maximum": 120}),
    record(animal={"enum": ["cat", "dog", "鳥"]}, tame={"type": "boolean"}),
    {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 5},
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    record(day={"type": "string", "format": "date"}),
    record(value={"anyOf": [WORD, DIGIT, {"type": "null"}]}),
    {**record(at={"$ref": "#/$defs/point"}), "$defs": {"point": record(x=DIGIT, y=DIGIT)}},
    record(score={"type": "number", "minimum": 0, "exclusiveMaximum": 1}),
    {"type": "array", "prefixItems": [{"const": "ok"}, WORD], "items": False, "minItems": 2},
    {"type": "object", "properties": {"note": WORD}},
]


def test_every_answer_that_stops_validates_and_survives_a_kill(exported, tmp_path):
    bundle = exported("HuggingFaceTB/SmolLM2-135M-Instruct")
    cluster = Cluster(bundle.path, tmp_path)
    cluster.start(decode=2, gateway_flags=[*PATIENT, "--http-port", 0])

    def ask(seed):
        schema = {"name": "example", "schema": SCHEMAS[seed % len(SCHEMAS)]}
        (choice,) = sdk.chat.completions.create(
            model="any",
            messages=[{"role": "user", "content": "Give an example in JSON."}],
            response_format={"type": "json_schema", "json_schema": schema},
            seed=seed,
            max_tokens=32,
            frequency_penalty=0.5,
        ).choices
        return choice.message.content, choice.finish_reason

    with cluster, open_sdk(cluster.gateway) as sdk, ThreadPoolExecutor(25) as threads:
        calm = list(threads.map(ask, range(100)))
        victim, generated = cluster.decode[0], "kvrelay_generated_tokens_total"
        before = victim.metric(generated)
        disturbed = threads.map(ask, range(100))
        wait_until(lambda: victim.metric(generated) > before + 40, "answers to be under way")
        victim.kill()
        assert list(disturbed) == calm
        migrations = cluster.gateway.metric("kvrelay_gateway_migrations_total")

    stopped = [(seed, text) for seed, (text, reason) in enumerate(calm) if reason == "stop"]
    print(f"{len(stopped)} of 100 stopped; {migrations:g} migrations")
    assert migrations > 0
    assert len(stopped) >= 70
    for seed, text in stopped:
        formats = jsonschema.FormatChecker()
        jsonschema.validate(json.loads(text), SCHEMAS[seed % len(SCHEMAS)], format_checker=formats)
