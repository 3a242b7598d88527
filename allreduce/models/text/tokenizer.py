"""A model's tokenizer, wherever it comes from."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from allreduce.errors import ModelError
from allreduce.models.text.chat import ChatTemplate
from allreduce.models.text.complaints import blaming
from allreduce.models.text.decoding import Detokenizer


class Tokenizer:
    """Turns text into a model's tokens, and back.

    `stop_tokens` are those with which the model ends its answer.
    """

    def __init__(
        self,
        source: str,
        encoder: Any,  # A `tokenizers.Tokenizer`.
        template: ChatTemplate | None,
        stop_tokens: Iterable[int],
        vocabulary: int,
    ) -> None:
        self._source = source
        self._encoder = encoder
        self._detokenizer = Detokenizer(source, encoder)
        self._template = template
        self._vocabulary = vocabulary
        self.stop_tokens = frozenset(token for token in stop_tokens if 0 <= token < vocabulary)

    @property
    def has_chat_template(self) -> bool:
        return self._template is not None

    def encode(self, text: str) -> list[int]:
        """Return the tokens of a plain prompt, after a BOS token if the model expects one."""
        check_text(text, "the prompt")
        return self.tokenize(text, add_special_tokens=True)

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """Return the tokens of a conversation, up to where the model's answer starts."""
        # A template writes its own BOS token.
        return self.tokenize(self.render_chat(messages), add_special_tokens=False)

    def render_chat(self, messages: Sequence[Mapping[str, str]]) -> str:
        """Return the text of a conversation, up to where the model's answer starts."""
        check_messages(messages)
        if self._template is None:
            raise ModelError(f"{self._source}: there is no chat template; give a plain prompt")
        return self._template.render(messages)

    def decode(self, tokens: Iterable[int]) -> str:
        """Return the text of the tokens, without the special ones."""
        return "".join(self.stream(tokens))

    def stream(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Yield text as soon as the tokens complete it. `after` is the prompt that they follow."""
        return self._detokenizer.stream(tokens, after)

    def tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        with blaming(self._source):
            tokens: list[int] = self._encoder.encode(
                text, add_special_tokens=add_special_tokens
            ).ids
        if (largest := max(tokens, default=0)) >= self._vocabulary:
            raise ModelError(
                f"{self._source}: the text has token {largest} "
                f"({self._encoder.id_to_token(largest)!r}), "
                f"but the model has only {self._vocabulary} tokens"
            )
        return tokens


def check_text(text: object, what: str) -> None:
    if not isinstance(text, str):
        raise TypeError(f"{what} must be a str, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{what} is not valid Unicode: character {error.start} is the lone surrogate "
            f"{text[error.start]!r}, as comes of bytes that are not UTF-8"
        ) from None


def check_messages(messages: object) -> None:
    if isinstance(messages, str | bytes) or not isinstance(messages, Sequence):
        raise TypeError(f"messages must be a list of dicts, not {type(messages).__name__}")
    if not messages:
        raise ValueError("messages is empty: a chat needs at least one")
    for number, message in enumerate(messages):
        what = f"messages[{number}]"
        if not isinstance(message, Mapping):
            raise TypeError(f"{what} must be a dict, not {type(message).__name__}")
        for key in ("role", "content"):
            if key not in message:
                raise ValueError(f"{what} has no {key!r}")
        for key, value in message.items():
            check_text(key, f"a key of {what}")
            check_text(value, f"{what}[{key!r}]")
