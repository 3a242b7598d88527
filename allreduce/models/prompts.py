"""What a model is asked: a text, or the messages of a chat."""

from collections.abc import Mapping, Sequence

from allreduce.models.decoder import require_room
from allreduce.models.text.tokenizer import Tokenizer, check_messages, check_text

Prompt = str | Sequence[Mapping[str, str]]


def plain_prompt(prompt: object) -> Prompt:
    """Check a prompt, and return it in built-in types, whose `repr` tells all of it."""
    if isinstance(prompt, str):
        check_text(prompt, "the prompt")
        if not prompt.strip():
            raise ValueError("the prompt is empty")
        return str(prompt)
    if isinstance(prompt, bytes) or not isinstance(prompt, Sequence):
        raise TypeError(f"the prompt must be a str or a list of dicts, not {type(prompt).__name__}")
    check_messages(prompt)
    return [dict(message) for message in prompt]


def encode_prompt(tokenizer: Tokenizer, prompt: Prompt, chat: bool) -> list[int]:
    if not isinstance(prompt, str):
        return tokenizer.encode_chat(prompt)
    if chat and tokenizer.has_chat_template:
        return tokenizer.encode_chat([{"role": "user", "content": prompt}])
    return tokenizer.encode(prompt)


def check_length(tokens: Sequence[int], context: int) -> None:
    if not tokens:
        raise ValueError("the prompt is empty once it is encoded")
    require_room(len(tokens), context)
