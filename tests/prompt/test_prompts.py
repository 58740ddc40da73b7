"""Raw and chat prompts, held to transformers."""

import shutil

import pytest

from kvrelay.core.errors import InvalidRequestError, ModelError
from kvrelay.core.request import Detail, Image
from kvrelay.prompt.prompter import Prompter
from tests.prompt.cases import MODELS, TEXTS, VISION_MODELS, chat, write_model_assets
from tests.support.pictures import encoded, noise

PICTURE = Image(encoded(noise(40, 30)))


def reference_ids(kit, turns):
    """The ids from transformers. A part that is not text is a Pillow image."""
    messages = []
    for role, *parts in turns:
        content = [
            {"type": "text", "text": part}
            if isinstance(part, str)
            else {"type": "image", "image": part}
            for part in parts
        ]
        messages.append({"role": role, "content": content})
    if not kit.prompter.accepts_images:
        messages = [{"role": role, "content": text} for role, text in turns]
        return kit.reference.apply_chat_template(messages, add_generation_prompt=True).input_ids
    return kit.processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=True)[0]


@pytest.mark.parametrize("model", MODELS)
def test_raw_prompts_equal_transformers(kit_of, model):
    kit = kit_of(model)
    eos = kit.reference.eos_token
    for text in [*TEXTS, f"one{eos}two {eos} three"]:
        assert list(kit.prompter.prompt(text).token_ids) == kit.reference.encode(text)


@pytest.mark.parametrize("model", ["llama2", "llama3", "llava", "mllama"])
def test_a_raw_prompt_that_spells_its_bos_gets_no_second(kit_of, model):
    kit = kit_of(model)
    ids = kit.prompter.prompt(kit.reference.bos_token + "Hello").token_ids
    assert ids[0] == kit.reference.bos_token_id
    assert ids.count(ids[0]) == 1


@pytest.mark.parametrize("model", MODELS)
def test_chats_equal_transformers(kit_of, model):
    kit = kit_of(model)
    for text in TEXTS:
        history = [("user", "Hi"), ("assistant", text), ("user", text)]
        # transformers hands Mllama's template a list for the system text, which it prints whole.
        system = [] if model == "mllama" else [("system", text)]
        for turns in ([("user", text)], history, system + history):
            assert list(kit.prompter.prompt(chat(*turns)).token_ids) == reference_ids(kit, turns)


@pytest.mark.parametrize("model", VISION_MODELS)
def test_image_chats_equal_transformers_and_their_spans_are_the_image_tokens(kit_of, model):
    kit = kit_of(model)
    wide, tall = noise(90, 40), noise(20, 70)
    for turns in (
        [("user", wide, "What is this?")],
        [("user", tall)],
        [("user", "\nLook:\n", wide, "\n\nand", tall)],
        [("user", wide, tall, "Both"), ("assistant", "Noise."), ("user", wide, "And this?")],
    ):
        files = [
            (role, *(p if isinstance(p, str) else Image(encoded(p), Detail.HIGH) for p in parts))
            for role, *parts in turns
        ]
        prompt = kit.prompter.prompt(chat(*files))
        assert list(prompt.token_ids) == reference_ids(kit, turns)
        sent = [part for turn in files for part in turn if isinstance(part, Image)]
        assert [placed.image for placed in prompt.images] == sent
        spanned = [at for i in prompt.images for s in i.spans for at in range(s.start, s.stop)]
        image_id = kit.processor.image_token_id
        assert spanned == [at for at, id_ in enumerate(prompt.token_ids) if id_ == image_id]


@pytest.mark.parametrize("model", [*MODELS, "sentencepiece", "tiktoken"])
def test_text_in_parts_equals_the_same_text_whole_in_every_role(kit_of, model):
    kit = kit_of(model)
    turns = [("system", "Be kind"), ("user", "Hello"), ("assistant", "Yes?"), ("user", "Goodbye")]
    whole = kit.prompter.prompt(chat(*turns))
    parted = chat(*((role, text[:2], "", text[2:]) for role, text in turns))
    assert kit.prompter.prompt(parted) == whole
    assert all(text in kit.tokenizer.decode(whole.token_ids) for _, text in turns)
    assert "'type'" not in kit.tokenizer.decode(whole.token_ids)


@pytest.mark.parametrize("model", [*MODELS, "sentencepiece", "llama2c", "tiktoken"])
def test_typed_special_tokens_stay_text(kit_of, model):
    kit = kit_of(model)
    image = [PICTURE] if kit.prompter.accepts_images else []

    def specials(*parts):
        ids = kit.prompter.prompt(chat(("user", *image, *parts))).token_ids
        assert "".join(parts) in kit.tokenizer.decode(ids)
        return [id_ for id_ in ids if kit.tokenizer.is_special(id_)]

    expected = specials("plain")
    for name in kit.tokenizer.specials:
        assert specials(name) == expected
        assert specials(name[:3], name[3:]) == expected


@pytest.mark.parametrize("model", VISION_MODELS)
def test_an_image_token_in_a_raw_prompt_is_no_image(kit_of, model):
    kit = kit_of(model)
    if kit.processor.image_token_id < kit.prompter.vocab_size:
        assert kit.prompter.prompt(kit.processor.image_token).images == ()
    else:
        with pytest.raises(InvalidRequestError, match="outside the vocabulary"):
            kit.prompter.prompt(kit.processor.image_token)


@pytest.mark.parametrize("model", VISION_MODELS)
def test_an_image_placed_alone_has_the_processors_tokens(kit_of, model):
    kit = kit_of(model)
    picture = noise(90, 40)
    ids, placed = kit.prompter.place_image(Image(encoded(picture), Detail.HIGH), start=7)
    expected = kit.processor(text=kit.processor.image_token, images=[picture]).input_ids[0]
    assert list(ids) == [id_ for id_ in expected if id_ != kit.tokenizer.bos_id]
    assert placed.spans[0].start == 7 + ids.index(kit.processor.image_token_id)


@pytest.fixture
def with_template(kit_of, tmp_path):
    def with_template(family, template):
        source = shutil.copytree(kit_of(family).source, tmp_path / "model")
        (source / "chat_template.jinja").write_text(template)
        if not template:
            (source / "chat_template.jinja").unlink()
        write_model_assets(source, tmp_path / "out")
        return Prompter(tmp_path / "out", context=2048, vocab_size=512)

    return with_template


def test_a_role_that_the_template_drops_is_refused_unless_a_user_can_say_it(with_template):
    template = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    prompter = with_template("llama", template)
    ids = prompter.prompt(chat(("system", "Be brief"), ("user", "Hi"))).token_ids
    assert prompter.tokenizer.decode(ids) == "Be brief\n\nHi"
    with pytest.raises(InvalidRequestError, match=r"drop the text of message 2 \(role assistant\)"):
        prompter.prompt(chat(("user", "Hi"), ("assistant", "Yes"), ("user", "Hi")))


def test_an_image_that_a_system_message_cannot_hold_opens_the_question(kit_of):
    prompt = kit_of("mllama").prompter.prompt
    expected = prompt(chat(("user", PICTURE, "\n\nHi")))
    assert prompt(chat(("system", PICTURE), ("user", "Hi"))) == expected


def test_an_image_that_the_template_drops_is_refused(with_template):
    template = "{% for m in messages %}{{ m.content | map(attribute='text') | join }}{% endfor %}"
    with pytest.raises(InvalidRequestError, match="drop images"):
        with_template("mllama", template).prompt(chat(("user", PICTURE, "Hi")))


def test_the_templates_own_refusal_is_passed_on(with_template):
    prompter = with_template("llama", "{{ raise_exception('name a language') if not language }}")
    with pytest.raises(InvalidRequestError, match="name a language"):
        prompter.prompt(chat(("user", "Hi")))


def test_a_template_cannot_reach_python_internals(with_template):
    prompter = with_template("llama", "{{ messages.__class__.__name__ }}{{ messages[0].content }}")
    with pytest.raises(InvalidRequestError, match="unsafe"):
        prompter.prompt(chat(("user", "Hi")))


def test_a_broken_template_fails_the_export(with_template):
    with pytest.raises(ModelError, match="not valid Jinja"):
        with_template("llama", "{% for %}")


def test_with_no_template_chat_is_refused_and_raw_text_works(with_template):
    prompter = with_template("llama3", "")
    assert len(prompter.prompt("Hi")) > 1
    with pytest.raises(InvalidRequestError, match="--raw"):
        prompter.prompt(chat(("user", "Hi")))


def test_an_image_for_a_text_decoder_is_refused(kit_of):
    alone = Prompter(kit_of("mllama").folder, context=2048, vocab_size=512, vision=False)
    for prompter in (kit_of("llama").prompter, alone):
        with pytest.raises(InvalidRequestError, match="takes text only, not images"):
            prompter.prompt(chat(("user", PICTURE, "Hi")))
