"""A prompt that is far too long is refused before it is tokenized whole."""

import itertools
import json
import sys
from unittest import mock

import pytest
from support.commands import run, write_script
from support.model_text import save_tokenizer
from support.model_zoo import folder_of, load_on
from support.ranks import catch

from allreduce.models import ContextFullError
from allreduce.models.prompts import encode_prompt
from allreduce.models.text.chat import ChatTemplate
from allreduce.models.text.from_huggingface import tokenizer_from_folder

pytest.importorskip("tokenizers")

WORDS = "Hello world, is the user in the world? "


def tokenizer_in(folder, template=None):
    save_tokenizer(folder)
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return tokenizer_from_folder("tiny", folder, 300)


def user(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize(
    ("characters", "context", "max_read", "renders"),
    [(1_000_000, 1024, 0, 0), (1_000_000, 10_000, 70_000, 1), (5_000_000, 50_000, 400_000, 0)],
)
@pytest.mark.parametrize("kind", ["plain", "chat", "many messages"])
def test_only_its_beginning_is_tokenized(tmp_path, kind, characters, context, max_read, renders):
    tokenizer, count = tokenizer_in(tmp_path), characters // len(WORDS)
    prompt = user(WORDS * 10) * (count // 10) if kind == "many messages" else WORDS * count
    encoder = tokenizer._encoder = mock.Mock(wraps=tokenizer._encoder)
    spy = mock.patch.object(ChatTemplate, "render", autospec=True, side_effect=ChatTemplate.render)
    with spy as render, pytest.raises(ContextFullError, match=f"holds {context:,} tokens"):
        encode_prompt(tokenizer, prompt, kind != "plain", context)
    assert sum(len(call.args[0]) for call in encoder.encode.mock_calls) <= max_read
    assert render.call_count == (0 if kind == "plain" else renders)


@pytest.mark.parametrize("text", [WORDS * 4000, "Hello<|im_start|>" * 9000], ids=["words", "names"])
def test_a_long_prompt_that_just_fits_keeps_its_tokens(tmp_path, text):
    tokenizer = tokenizer_in(tmp_path)
    for chat, tokens in enumerate((tokenizer.encode(text), tokenizer.encode_chat(user(text)))):
        assert encode_prompt(tokenizer, text, bool(chat), len(tokens)) == tokens


def test_text_that_the_template_leaves_out_does_not_count(tmp_path):
    tokenizer = tokenizer_in(tmp_path, "{{ messages[-1].content }}")
    messages = user(WORDS * 3000) + user("Hello")
    assert encode_prompt(tokenizer, messages, True, 1024) == tokenizer.encode("Hello")


def test_text_that_the_template_adds_does(tmp_path):
    tokenizer = tokenizer_in(tmp_path, "{{ messages[0].content * 20000 }}")
    with pytest.raises(ContextFullError, match="the prompt has 100,000 characters"):
        encode_prompt(tokenizer, "Hello", True, 1024)


def overfill(folder):
    model = load_on("cpu", folder)
    model.logits([1, 2, 3])
    for prompt in (WORDS * 3000, WORDS * 30_000, user(WORDS * 30_000)):
        assert "characters" in str(catch(ContextFullError, model.generate, prompt)[0])
    for tokens in (itertools.repeat(1), range(10**12)):
        catch(ContextFullError, model.logits, tokens)
    assert model.logits(iter([4])).shape[0] == 1
    return model.tokens


def test_every_rank_gets_the_same_kind_of_error_and_goes_on(job):
    assert job(2).run(overfill, folder_of("llama")) == [[1, 2, 3, 4]] * 2


@pytest.mark.slow
def test_60_megabytes_under_a_cap_of_3_gibibytes(tmp_path):
    script = f"""
        import resource, sys
        resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
        import allreduce
        from allreduce import cli, models

        prompt = {json.dumps(WORDS)} * 1_540_000
        for flags in ([], ["--raw"], ["--system", "Be brief."], ["--context", "1000000"]):
            print(cli.main(["generate", sys.argv[1], prompt, "--device", "cpu", *flags]) != 0)
        with allreduce.Pipeline(device="cpu") as pipe:
            model = models.load(sys.argv[1], pipe)
            for chat in (True, False):
                try:
                    model.generate(prompt, chat=chat)
                except models.ContextFullError:
                    print(True)
    """
    outcome = run([sys.executable, write_script(tmp_path, script), folder_of("llama")], tmp_path)
    assert (outcome.returncode, outcome.stdout) == (0, "True\n" * 6), outcome.stderr
    assert outcome.stderr.count("allreduce: the context is full") == 4
