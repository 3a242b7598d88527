"""Tokenizers from folders and from GGUF metadata, streamed text, and the template's sandbox."""

import json
import random
import sys
from datetime import date
from types import SimpleNamespace

import numpy as np
import pytest
from support import model_text
from support.commands import run
from support.model_text import BYTE, CONTROL, NORMAL, SIZE, UNKNOWN, USER_DEFINED

from allreduce.errors import ModelError
from allreduce.models.checkpoint import Checkpoint
from allreduce.models.text import chat, open_tokenizer

tokenizers = pytest.importorskip("tokenizers")

END_OF_TEXT, START, END = range(SIZE - 3, SIZE)
HELLO, WORLD, USER = 270, 274, 276
HI = [{"role": "user", "content": "Hello"}]
SCRAPS = [*"1234's(). \n\té你😀", "Hello", " world", "    ", "\r\n", "<|im_end|>"]


def opened(text, vocabulary=1000):
    return open_tokenizer(Checkpoint("tiny", SimpleNamespace(vocabulary=vocabulary), {}, text))


def update(file, **changes):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | changes))


def changed(metadata, **changes):
    """None removes a key."""
    merged = metadata | {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    return {key: value for key, value in merged.items() if value is not None}


def pieces(metadata, text):
    return [metadata["tokenizer.ggml.tokens"][token] for token in opened(metadata).encode(text)]


def rendered(program, messages=HI):
    return chat.ChatTemplate("tiny", program, {"bos_token": "<s>"}).render(messages)


def error_of(call, *arguments):
    with pytest.raises(ModelError) as caught:
        call(*arguments)
    message = str(caught.value)
    assert message.isprintable()
    assert len(message) < 600
    return message


@pytest.fixture
def folder(tmp_path):
    model_text.save_tokenizer(tmp_path)
    return tmp_path


@pytest.fixture
def metadata(folder):
    return model_text.gguf_metadata(folder, vocabulary=SIZE + 4)


@pytest.fixture(params=["folder", "metadata"])
def tokenizer(request):
    return opened(request.getfixturevalue(request.param))


@pytest.fixture
def sentencepiece():
    scores = dict.fromkeys("▁abc", -9.0) | {"ab": -3.0, "bc": -2.0, "▁a": -4.0, "▁ab": -5.0}
    scores |= dict.fromkeys(["▁▁", "▁▁▁"], -1e9)
    return changed(
        {},
        model="llama",
        tokens=["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *scores],
        token_type=[UNKNOWN, CONTROL, CONTROL] + [BYTE] * 256 + [NORMAL] * len(scores),
        scores=[0.0] * 259 + list(scores.values()),
    )


def test_importing_loads_no_text_library(tmp_path):
    heavy = {"jinja2", "tokenizers", "transformers"}
    code = f"import sys, allreduce.models.text; print({heavy} & set(sys.modules))"
    assert run([sys.executable, "-c", code], tmp_path).stdout == "set()\n"


def test_text_is_encoded_and_decoded_as_the_library_does(tokenizer, folder):
    assert tokenizer.encode("Hello world!<|im_end|>") == [HELLO, WORLD, ord("!"), END]
    reference = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    generator = random.Random(0)
    for length in range(60):
        text = "".join(generator.choices(SCRAPS, k=length))
        assert tokenizer.encode(text) == reference.encode(text).ids
        assert tokenizer.decode(tokenizer.encode(text)) == text.replace("<|im_end|>", "")
        noise = generator.choices(range(SIZE + 8), k=length)
        assert tokenizer.decode(np.array(noise, np.int32)) == reference.decode(noise)


def test_a_chat_is_encoded_by_its_template(tokenizer):
    assistant = [277, ord("s"), 278, 279]
    assert tokenizer.has_chat_template
    assert tokenizer.encode_chat(HI) == [START, USER, 10, HELLO, END, 10, START, *assistant, 10]


def test_a_prompt_and_a_chat_each_get_one_bos(folder, metadata):
    saved = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    saved.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", END_OF_TEXT)]
    )
    saved.enable_truncation(2)
    saved.enable_padding(length=9)
    saved.save(str(folder / "tokenizer.json"))
    program = "{{ bos_token + messages[0].content + eos_token }}"
    update(folder / "tokenizer_config.json", chat_template=program)
    metadata = changed(metadata, add_bos_token=True) | {"tokenizer.chat_template": program}
    for tokenizer in opened(folder), opened(metadata):
        assert tokenizer.encode("Hello world") == [END_OF_TEXT, HELLO, WORLD]
        assert tokenizer.encode_chat(HI) == [END_OF_TEXT, HELLO, END]


def test_a_stream_yields_each_character_as_soon_as_it_is_whole(tokenizer):
    pulled = []

    def tokens():
        for token in [HELLO, *"你".encode(), END, SIZE + 1, 10**6, WORLD, *"😀".encode()[:2]]:
            pulled.append(token)
            yield token

    seen = [(text, len(pulled)) for text in tokenizer.stream(tokens())]
    assert seen == [("Hello", 1), ("你", 4), (" world", 8), ("\ufffd", 10)]


def test_a_stream_finishes_a_character_that_its_prompt_began(tokenizer):
    *begun, last = "😀".encode()
    assert list(tokenizer.stream([last, WORLD], after=[HELLO, *begun, END])) == ["😀", " world"]


def test_a_stream_does_not_hoard_broken_bytes(tokenizer):
    assert list(tokenizer.stream([0x80] * 1000)) == ["\ufffd"] * 1000


def test_tokenizers_with_another_interface_is_named(folder, metadata, monkeypatch):
    monkeypatch.setattr(tokenizers, "__version__", "1.0.1")
    for source in (folder, metadata):
        with pytest.raises(ModelError, match=r"tokenizers before 1\.0, not 1\.0\.1: pip install"):
            opened(source)


def test_a_folders_stop_tokens_come_from_three_files(folder):
    update(folder / "config.json", eos_token_id=5)
    update(folder / "generation_config.json", eos_token_id=[6, 7, 5000])
    assert opened(folder).stop_tokens == {5, 6, 7, END}


def test_an_old_folder_has_its_special_tokens_in_a_file_of_their_own(folder):
    settings = folder / "tokenizer_config.json"
    settings.write_text(json.dumps({"chat_template": "{{ bos_token }}Hello{{ eos_token }}"}))
    roles = {"bos_token": {"content": "<|im_start|>"}, "eos_token": "<|im_end|>"}
    update(folder / "special_tokens_map.json", **roles)
    assert opened(folder).encode_chat(HI) == [START, HELLO, END]
    assert opened(folder).stop_tokens == {END}
    update(settings, added_tokens_decoder={})  # Then transformers ignores that file.
    assert opened(folder).encode_chat(HI) == [HELLO]


def test_a_ggufs_stop_tokens_include_the_ends_of_turns(metadata):
    metadata["tokenizer.ggml.tokens"][SIZE] = "</s>"
    metadata["tokenizer.ggml.token_type"][SIZE] = NORMAL
    tokenizer = opened(changed(metadata, eos_token_id=5, eot_token_id=6, eom_token_id=7))
    assert tokenizer.stop_tokens == {5, 6, 7, END, END_OF_TEXT}


def test_added_tokens_that_are_not_special_keep_their_text(folder, metadata):
    listed = {str(SIZE): {"content": "<é b>", "special": False}}
    update(folder / "tokenizer_config.json", added_tokens_decoder=listed)
    metadata["tokenizer.ggml.tokens"][SIZE] = "<é b>"
    metadata["tokenizer.ggml.token_type"][SIZE] = USER_DEFINED
    for tokenizer in opened(folder), opened(metadata):
        assert tokenizer.encode("Hello<é b>") == [HELLO, SIZE]
        assert tokenizer.decode([START, SIZE]) == "<é b>"


def test_the_default_of_named_templates_is_used(folder):
    named = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": "Hello"}]
    update(folder / "tokenizer_config.json", chat_template=named)
    assert opened(folder).encode_chat(HI) == [HELLO]


def test_a_template_file_wins_and_files_from_windows_load(folder):
    update(folder / "tokenizer_config.json", eos_token={"content": "<|im_start|>"})
    (folder / "chat_template.jinja").write_text(
        "{% if true %}\nHello\n{{ eos_token }}{% endif %}\n"
    )
    for file in folder.iterdir():
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert opened(folder).encode_chat(HI) == [HELLO, 10, START]


def test_a_chat_needs_a_template(folder, metadata):
    (folder / "tokenizer_config.json").unlink()
    del metadata["tokenizer.chat_template"]
    for tokenizer in opened(folder), opened(metadata):
        assert not tokenizer.has_chat_template
        assert "no chat template" in error_of(tokenizer.encode_chat, HI)


@pytest.mark.parametrize(
    ("pre", "text", "expected"),
    [
        ("gpt-2", "1234 1.\n", "123 4 Ġ1 . Ċ"),
        (None, "it's 3434", "i t ' s Ġ 34 3 4"),
        ("smollm", "12 1's", "1 2 Ġ 1 's"),
        ("llama-bpe", "3434 1.\noH", "<|endoftext|> 34 3 4 Ġ 1 .Ċ oH"),
        ("llama-bpe", "Hello whole", "<|endoftext|> Hello Ġwhole"),
        ("qwen2", "12.\ne\u0301 whole", "1 2 .Ċ Ã© Ġw h o l e"),
        ("deepseek-r1-qwen", "12.\n", "1 2 .Ċ"),
        ("tekken", "oH12 whole", "<|endoftext|> o H 1 2 Ġwhole"),
    ],
)
def test_a_gguf_names_how_words_are_cut(metadata, pre, text, expected):
    metadata["tokenizer.ggml.tokens"][SIZE] = "Ġwhole"  # No merge gives it.
    metadata["tokenizer.ggml.token_type"][SIZE] = NORMAL
    assert pieces(changed(metadata, pre=pre, add_bos_token=None), text) == expected.split()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "<s>"),
        ("ab abc", "<s> ▁ab ▁a bc"),
        ("é\n", "<s> ▁ <0xC3> <0xA9> <0x0A>"),
        (" c    c", "<s> ▁▁ c ▁▁▁ ▁ c"),
        ("a</s>a", "<s> ▁a </s> ▁a"),
    ],
)
def test_sentencepiece_merges_by_scores(sentencepiece, text, expected):
    assert pieces(sentencepiece, text) == expected.split()


def test_sentencepiece_drops_only_the_space_that_it_added(sentencepiece):
    tokenizer = opened(sentencepiece)
    bos, first, *rest = tokenizer.encode("ab abc é")
    assert tokenizer.stop_tokens == {2}
    assert tokenizer.decode([bos, first, *rest]) == "ab abc é"
    assert list(tokenizer.stream([first], after=[bos])) == ["ab"]
    assert list(tokenizer.stream(rest, after=[bos, first])) == [" a", "bc", " ", "é"]
    bare = changed(sentencepiece, add_space_prefix=False, add_bos_token=False)
    assert pieces(bare, "ab a") == ["ab", "▁a"]
    assert opened(bare).decode([first]) == " ab"


@pytest.mark.parametrize(
    ("settings", "tokens", "text"),
    [
        ({"legacy": True}, [3, 0, 3], "a a"),
        ({"legacy": False}, [3, 0, 2], "aa"),
        ({"add_prefix_space": False}, [2, 0, 2], "aa"),
    ],
)
def test_a_llama_folders_settings_place_its_spaces(tmp_path, settings, tokens, text):
    model = tokenizers.models.BPE({"</s>": 0, "▁": 1, "a": 2, "▁a": 3}, [("▁", "a")])
    saved = tokenizers.Tokenizer(model)
    saved.normalizer = tokenizers.normalizers.Prepend("▁")
    saved.decoder = tokenizers.decoders.Metaspace()
    saved.save(str(tmp_path / "tokenizer.json"))
    named = {"tokenizer_class": "LlamaTokenizer", "eos_token": "</s>"}
    update(tmp_path / "tokenizer_config.json", **named, **settings)
    assert opened(tmp_path).encode("a</s>a") == tokens
    assert opened(tmp_path).decode(tokens) == text


def test_a_model_may_have_no_tokenizer(tmp_path):
    for text in tmp_path, {}, changed({}, model="none"), changed({}, model="no_vocab"):
        assert error_of(opened, text).startswith("tiny has no tokenizer")
    (tmp_path / "tokenizer.model").touch()
    assert "has tokenizer.model but no tokenizer.json" in error_of(opened, tmp_path)


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("tokenizer.json", b'{"model": ', "malformed tokenizer"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        ("tokenizer.json", {"decoder": None}, "only byte-level and SentencePiece"),
        ("tokenizer_config.json", b"{", "JSON"),
        ("tokenizer_config.json", {"eos_token": 3}, "eos_token must be"),
        ("tokenizer_config.json", {"added_tokens_decoder": {"1": 2}}, "malformed tokenizer"),
        ("tokenizer_config.json", {"chat_template": [{"name": "rag"}]}, 'named "default"'),
        ("generation_config.json", {"eos_token_id": ["2"]}, "eos_token_id must be"),
        ("chat_template.jinja", b"\xff", "not UTF-8"),
    ],
)
def test_a_malformed_file_is_named(folder, name, damage, cause):
    if isinstance(damage, bytes):
        (folder / name).write_bytes(damage)
    else:
        update(folder / name, **damage)
    message = error_of(opened, folder)
    assert message.startswith(f"{folder / name}: ")
    assert cause in message


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model": "bert"}, "model is 'bert'"),
        ({"pre": "novel"}, "pre is 'novel'"),
        ({"tokens": None}, "tokens is missing"),
        ({"tokens": [1]}, "tokens must be a list of str"),
        ({"tokens": ["a"] * (SIZE + 4)}, "a token twice"),
        ({"token_type": [1]}, "1 values for 304 tokens"),
        ({"merges": ["Hel lo"]}, "malformed tokenizer"),
        ({"merges": ["<|endoftext|> <|endoftext|>"]}, "which is no token"),
        ({"eos_token_id": 304}, "eos_token_id is 304"),
        ({"add_bos_token": "yes"}, "must be of type bool"),
        ({"add_bos_token": True, "bos_token_id": None}, "bos_token_id is missing"),
        ({"model": "llama"}, "scores is missing"),
    ],
)
def test_malformed_metadata_is_named(metadata, changes, cause, capfd):
    message = error_of(opened, changed(metadata, **changes))
    assert message.startswith("tiny: ")
    assert cause in message
    assert capfd.readouterr().err == ""


def test_a_token_that_the_model_lacks_is_refused(folder):
    tokenizer = opened(folder, vocabulary=END)
    assert "token 299 ('<|im_end|>')" in error_of(tokenizer.encode, "<|im_end|>")


@pytest.mark.parametrize(
    ("method", "argument", "error", "cause"),
    [
        ("encode", b"Hello", TypeError, "must be a str, not bytes"),
        ("encode", "a\udcff", ValueError, "character 1 is the lone surrogate"),
        ("encode_chat", "Hello", TypeError, "list of dicts, not str"),
        ("encode_chat", [], ValueError, "is empty"),
        ("encode_chat", ["Hello"], TypeError, r"\[0\] must be a dict"),
        ("encode_chat", [*HI, {"role": "user"}], ValueError, r"\[1\] has no 'content'"),
        ("encode_chat", [{"role": "user", "content": None}], TypeError, "'content'] must be a str"),
        ("encode_chat", [{"role": "user", "content": "\ud800"}], ValueError, "lone surrogate"),
        ("decode", [-1], ValueError, "-1 is not a token"),
        ("decode", [1.0], TypeError, "integer"),
    ],
)
def test_bad_arguments_are_named(folder, method, argument, error, cause):
    with pytest.raises(error, match=cause):
        getattr(opened(folder), method)(argument)


def test_templates_have_the_dialect_of_transformers_and_messages_stay_text():
    program = """\
{{ bos_token }}{{ strftime_now('%Y') }} {{ tools is none }}
{% for message in messages %}
    {% if loop.index == 2 %}{% break %}{% endif %}
    {% generation %}
{{ message | tojson }}
    {% endgeneration %}
{{ message.content }}
{% endfor %}
"""
    content = "{{ 7 * 7 }} <é>\r\n"
    as_json = '{"role": "user", "content": "{{ 7 * 7 }} <é>\\r\\n"}'
    expected = f"<s>{date.today().year} True\n{as_json}\n{content}\n"
    assert rendered(program, [{"role": "user", "content": content}, *HI]) == expected


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        ("{{ raise_exception('roles\nmust \\x1b alternate' + '!' * 9999) }}", "must alternate"),
        ("{% if %}", "TemplateSyntaxError"),
        ("{{ ''.__class__.__mro__ }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{% include 'tokenizer.json' %}", "no loader"),
        ("{{ '\\ud800' }}", "surrogates"),
        ("{{ 'a' * 10**6 }}", "wrote 1000000 characters"),
        ("{{ 'a'.center(10**9) }}", "more than 512 MiB"),
    ],
)
def test_a_template_is_confined(program, cause):
    message = error_of(rendered, program)
    assert message.startswith("tiny: the chat template failed: ")
    assert cause in message


@pytest.mark.parametrize("limit", ["_CPU_SECONDS", "_WAIT_SECONDS"])
def test_a_template_cannot_hang(monkeypatch, limit):
    monkeypatch.setattr(chat, limit, 0.1)
    assert "did not finish in 0.1 s" in error_of(rendered, "{{ 9 ** (9 ** 9) }}")
