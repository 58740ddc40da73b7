"""A receipt's text is a stored format, and anyone can send one."""

from dataclasses import replace

import pytest

from kvrelay.core import limits
from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.fingerprint import Fingerprint
from kvrelay.core.job import AnswerStructure, Job, PlacedImage, Prompt, Thought, ToolCallSpec
from kvrelay.core.receipt import Receipt, short_digest
from kvrelay.core.request import Image, Request, Tool
from kvrelay.core.sampling import Constraint, Sampling
from kvrelay.gateway.receipts import ReceiptWriter
from kvrelay.prompt.chat.variables import clock_format

# As version 1 wrote it. Users have stored such receipts, so never change this text.
STORED = (
    "kvr1;name=org/model%3B+%C3%BC;model=3c631ab007294c1a;quantization=int8;"
    "adapter=adadadadadadadad;release=0.2.0;numerics=exact-2+kv-int8;template=0a1b2c3d;"
    "date=2027-01-05;context=2048;defaults=f2ea7763;temperature=0.6;top_k=0;top_p=1.0;"
    "min_p=0.0;seed=7;repetition_penalty=1.0;prompt=8360d6f5;options=959ae500;grammar=6fb09a58;"
    "check=34a8bdb5"
)


class FixedPrompter:
    template_digest, spaces_answers = "0a1b2c3d", False
    sampling_defaults = {"temperature": 0.6}  # noqa: RUF012

    def date_for(self, input):
        return "2027-01-05"


@pytest.fixture(autouse=True)
def first_release(monkeypatch):
    monkeypatch.setattr("kvrelay.gateway.receipts.VERSION", "0.2.0")


def written(name="org/model; ü", receipt=None):
    sampling = Sampling(seed=7, temperature=0.6, presence_penalty=1, logit_bias={5: 2})
    request = Request("", sampling, stop=("end",), receipt=receipt)
    job = Job(
        Prompt((1, 2, 3), (PlacedImage(Image(b"picture"), ()),)),
        sampling,
        stop_token_ids=frozenset({2}),
        constraint=Constraint("regex", ("a+",)),
        structure=AnswerStructure(
            Thought("<think>", "</think>", budget=9), ToolCallSpec("hermes", (Tool("f", "", "{}"),))
        ),
    )
    model = name, Fingerprint("w", "int8:v3", "executorch", "t", "k"), "ad" * 16
    writer = ReceiptWriter([request], *model, FixedPrompter(), lambda: {"exact-2 kv-int8"})
    writer.restored(request)
    writer.add_job(job)
    writer.add_limit(2045, 2048)
    return writer.fields()["receipt"]


def resealed(old, new):
    """What a forger can make, since the checksum has no key."""
    assert old in STORED
    body = STORED.rpartition(";check=")[0].replace(old, new)
    return f"{body};check={short_digest(body)}"


def test_a_stored_receipt_still_reads_and_still_matches_its_request():
    receipt = Receipt.parse(f" {STORED}\n")

    assert (receipt.name, receipt.numerics) == ("org/model; ü", "exact-2 kv-int8")
    assert (receipt.seed, receipt.temperature, receipt.context) == (7, 0.6, 2048)
    assert written() == written(receipt=receipt) == STORED


def test_the_longest_name_and_values_fit_the_limit():
    receipt = Receipt.parse(written("😀" * 4096))
    longest = replace(receipt, numerics="x " * 100, seed=2**64 - 1, temperature=1 / 3)

    assert Receipt.parse(str(longest)) == longest


def test_any_changed_or_lost_character_is_noticed():
    for at in range(len(STORED)):
        for damaged in STORED[:at], STORED[:at] + "~" + STORED[at + 1 :]:
            with pytest.raises(InvalidRequestError, match="receipt"):
                Receipt.parse(damaged)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ({"seed": 1}, "must be a string"),
        ("x" * (limits.MAX_RECEIPT_CHARACTERS + 1), "the limit is 2048"),
        ("chatcmpl-123", "not a receipt"),
        ("kvr2;anything", "needs a later release"),
        (STORED + "\ud800", "checksum is wrong"),
        (resealed("seed=7", "seed=-7"), "its seed is not from 0"),
        (resealed("seed=7", "seed=x"), "its seed is not a number"),
        (resealed("temperature=0.6", "temperature=nan"), "its temperature is not finite"),
        (resealed("context=2048", "context=-1"), "its context is negative"),
        (resealed("2027-01-05", "yesterday"), "its date is not a date"),
        (resealed(";seed=7", ""), "it has no seed"),
        (resealed("seed=7", "seed=7;seed=8"), "'seed' is unknown or repeated"),
        (resealed("seed=7", "seed=7;tenant=other"), "'tenant' is unknown or repeated"),
    ],
    ids=lambda it: ascii(it)[:30],
)
def test_a_bad_receipt_is_refused_with_its_cause(text, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        Receipt.parse(text)


@pytest.mark.parametrize(
    ("template", "kept"),
    [
        ("{{ messages }}", ""),
        ("{% if strftime_now is defined %}{{ strftime_now('%d %b %Y') }}{% endif %}", "%Y-%m-%d"),
        ("""{{ strftime_now("%Y") }}{{ strftime_now('%H:%M') }}""", "%Y-%m-%dT%H:%M:%S"),
        ("{{ strftime_now(format) }}", "%Y-%m-%dT%H:%M:%S"),
        ("{% set now = strftime_now %}{{ now('%H') }}", "%Y-%m-%dT%H:%M:%S"),
    ],
)
def test_the_time_of_day_is_kept_only_if_the_template_may_print_it(template, kept):
    assert clock_format(template) == kept
