"""Checks a prompt, which is a text or the messages of a chat, and turns it into tokens.

Tokenizing takes over 100 bytes of memory a character. So a prompt that is far too long for the
context is rejected by its length, or by counting its tokens a chunk at a time.
"""

from collections.abc import Mapping, Sequence

from allreduce.models.decoder import context_full, require_room
from allreduce.models.text.tokenizer import Tokenizer, check_messages, check_text

Prompt = str | Sequence[Mapping[str, str]]

_CHUNK_CHARACTERS = 1 << 16  # A longer text is first counted in such chunks.
_MAX_CHARACTERS_PER_TOKEN = 128
# Longer messages might not fit in a template's sandbox, so they are counted before it runs.
_MAX_UNCOUNTED_CHARACTERS = 1 << 22


def plain_prompt(prompt: object) -> Prompt:
    """Check a prompt, and return it in built-in types, so that ranks can compare its `repr`."""
    if isinstance(prompt, str):
        check_text(prompt, "the prompt")
        if not prompt.strip():
            raise ValueError("the prompt is empty")
        return str(prompt)
    if isinstance(prompt, bytes) or not isinstance(prompt, Sequence):
        raise TypeError(f"the prompt must be a str or a list of dicts, not {type(prompt).__name__}")
    check_messages(prompt)
    return [dict(message) for message in prompt]


def encode_prompt(tokenizer: Tokenizer, prompt: Prompt, chat: bool, context: int) -> list[int]:
    """Return a prompt's tokens. With `chat`, a text becomes the user's message in the template."""
    if isinstance(prompt, str) and chat and tokenizer.has_chat_template:
        prompt = [{"role": "user", "content": prompt}]
    is_plain = isinstance(prompt, str)
    if isinstance(prompt, str):
        text = prompt
    else:
        given = "".join(value for message in prompt for value in message.values())
        _check_character_count(given, context)
        if len(given) > _MAX_UNCOUNTED_CHARACTERS:
            _check_token_count(tokenizer, given, context)
        text = tokenizer.render_chat(prompt)
    _check_character_count(text, context)
    if len(text) > _CHUNK_CHARACTERS:
        _check_token_count(tokenizer, text, context)
    return tokenizer.tokenize(text, add_special_tokens=is_plain)


def check_length(tokens: Sequence[int], context: int) -> None:
    """Raise unless an encoded prompt has some tokens, and fits in the context."""
    if not tokens:
        raise ValueError("the prompt is empty once it is encoded")
    require_room(len(tokens), context)


def _check_character_count(text: str, context: int) -> None:
    if len(text) > max(_CHUNK_CHARACTERS, _MAX_CHARACTERS_PER_TOKEN * context):
        raise context_full(context, f"the prompt has {len(text):,} characters")


def _check_token_count(tokenizer: Tokenizer, text: str, context: int) -> None:
    count = 0
    for start in range(0, len(text), _CHUNK_CHARACTERS):
        chunk = text[start : start + _CHUNK_CHARACTERS]
        count += len(tokenizer.tokenize(chunk, add_special_tokens=False))
        if count > 2 * context:  # A cut may add a few tokens, so only the whole decides near it.
            raise context_full(context, f"the prompt has {len(text):,} characters")
