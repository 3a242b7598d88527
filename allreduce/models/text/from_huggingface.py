"""Builds a `Tokenizer` from the files of a Hugging Face folder, as transformers 5 does."""

from pathlib import Path
from typing import Any

from allreduce.errors import ModelError
from allreduce.models.extras import require, wrap_errors
from allreduce.models.files.reading import check_downloaded, open_regular, read_json
from allreduce.models.text.chat import ChatTemplate
from allreduce.models.text.tokenizer import SPACE, Encoder, Spelling, Tokenizer, spelling_of

_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def tokenizer_from_folder(name: str, folder: Path, vocabulary: int) -> Tokenizer:
    """Return a folder's tokenizer. `vocabulary` is how many tokens the model has."""
    file, settings_file = folder / "tokenizer.json", folder / "tokenizer_config.json"
    if not file.exists():
        raise ModelError(_missing_tokenizer_message(name, folder))
    encoder = _read_encoder(file)
    settings = _read_if_there(settings_file)
    special_tokens = _special_tokens(settings_file, settings)
    if "added_tokens_decoder" not in settings:  # It was saved by an old transformers.
        older_file = folder / "special_tokens_map.json"
        special_tokens |= _special_tokens(older_file, _read_if_there(older_file))
    is_sentencepiece = spelling_of(str(file), encoder) is not Spelling.BYTE_LEVEL
    with wrap_errors(str(settings_file)):
        if is_sentencepiece and str(settings.get("tokenizer_class")).startswith("LlamaTokenizer"):
            _set_space_prefix(encoder, settings)
        _add_tokens(encoder, settings, special_tokens)
    stop_tokens = _eos_ids(folder / "config.json") + _eos_ids(folder / "generation_config.json")
    if "eos_token" in special_tokens:
        stop_tokens.append(encoder.token_to_id(special_tokens["eos_token"]))
    template = _template(settings_file, settings, special_tokens)
    return Tokenizer(name, encoder, template, stop_tokens, vocabulary)


def _missing_tokenizer_message(name: str, folder: Path) -> str:
    for other in ("tokenizer.model", "vocab.json"):
        if (folder / other).exists():
            return (
                f"{name} has {other} but no tokenizer.json; to write one, load the folder "
                "with transformers' AutoTokenizer and call save_pretrained"
            )
    return f"{name} has no tokenizer: there is no tokenizer.json"


def _read_text(file: Path) -> str:
    with open_regular(file) as opened:
        check_downloaded(file, opened)
        data = opened.read()
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ModelError(f"{file}: not UTF-8 text: {error}") from error


def _read_if_there(file: Path) -> dict[str, Any]:
    return read_json(file) if file.exists() else {}


def _read_encoder(file: Path) -> Encoder:
    tokenizers, description = require("tokenizers"), _read_text(file)
    with wrap_errors(str(file)):
        encoder = tokenizers.Tokenizer.from_str(description)
    # The file keeps whatever the last batch before it was saved had asked for.
    encoder.no_truncation()
    encoder.no_padding()
    return encoder


def _special_tokens(file: Path, settings: dict[str, Any]) -> dict[str, str]:
    found = {}
    for role in _ROLES:
        if token := settings.get(role):
            text = token.get("content") if isinstance(token, dict) else token
            if not isinstance(text, str) or not text:
                raise ModelError(f"{file}: {role} must be a token's text, not {token!r:.60}")
            found[role] = text
    return found


def _set_space_prefix(encoder: Encoder, settings: dict[str, Any]) -> None:
    """Put a space before the text as Llama's settings say: they overrule tokenizer.json."""
    tokenizers = require("tokenizers")
    scheme = "always" if settings.get("legacy") else "first"  # Or after special tokens too.
    if settings.get("add_prefix_space") is False:
        scheme = "never"
    encoder.normalizer = tokenizers.normalizers.Sequence([])
    encoder.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(SPACE, scheme, split=False)
    encoder.decoder = tokenizers.decoders.Metaspace(SPACE, scheme)


def _add_tokens(encoder: Encoder, settings: dict[str, Any], special_tokens: dict[str, str]) -> None:
    """Add the tokens that the settings have, and tokenizer.json may lack."""
    added_token = require("tokenizers").AddedToken
    listed = settings.get("added_tokens_decoder") or {}
    for token in (listed[number] for number in sorted(listed, key=int)):
        flags = {flag: token[flag] for flag in _TOKEN_FLAGS if flag in token}
        encoder.add_tokens([added_token(token["content"], **flags)])
    known = {token.content for token in encoder.get_added_tokens_decoder().values()}
    encoder.add_special_tokens([text for text in special_tokens.values() if text not in known])


def _eos_ids(file: Path) -> list[int]:
    value = _read_if_there(file).get("eos_token_id")
    if value is None:
        return []
    ids = value if isinstance(value, list) else [value]
    if any(type(each) is not int for each in ids):
        raise ModelError(f"{file}: eos_token_id must be an id or a list of ids, not {value!r:.60}")
    return ids


def _template(
    settings_file: Path, settings: dict[str, Any], special_tokens: dict[str, str]
) -> ChatTemplate | None:
    file = settings_file.with_name("chat_template.jinja")
    if file.exists():
        program = _read_text(file)
    else:
        file, program = settings_file, _default_program(settings_file, settings)
    return ChatTemplate(str(file), program, special_tokens) if program else None


def _default_program(file: Path, settings: dict[str, Any]) -> str:
    match settings.get("chat_template"):
        case None:
            return ""
        case str(program):
            return program
        case list(named):
            for entry in named:
                match entry:
                    case {"name": "default", "template": str(program)}:
                        return program
    raise ModelError(f'{file}: chat_template must be text, or a list with one named "default"')
