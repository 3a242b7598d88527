"""The public interface: `load`, and the `Model` that it returns.

Arguments are checked here, on all ranks together, so that a bad one raises on every rank.
"""

import functools
import itertools
import os
from collections.abc import Iterable, Sized

from allreduce.arrays import HostArray
from allreduce.dtypes import DTypeLike
from allreduce.models.all_or_none import all_or_none, from_first_rank, require_same
from allreduce.models.checkpoint import Checkpoint, Progress
from allreduce.models.decoder import Decoder, context_full, require_room
from allreduce.models.files import open_checkpoint
from allreduce.models.generation import Generation, Sampling, generate_tokens
from allreduce.models.loading import LoadOptions, load_decoder
from allreduce.models.prompts import Prompt, check_length, encode_prompt, plain_prompt
from allreduce.models.text import Tokenizer, open_tokenizer
from allreduce.ops.settings import at_least, flag, integer, or_none, read_each
from allreduce.pipeline import Pipeline

_CHECKS = {"max_tokens": or_none(at_least(0)), "chat": flag}


def load(
    model: str | os.PathLike[str],
    pipe: Pipeline,
    *,
    quant: str | None = None,
    dtype: DTypeLike = None,
    context: int | None = None,
    progress: Progress | None = None,
) -> "Model":
    """Collective. Read this rank's shard of a model onto the pipeline's device.

    Args:
        model: A GGUF file, a Hugging Face folder, or a name on the hub.
        quant: A block format, such as "q4_0", to which every matrix is quantised.
        dtype: Of the activations, the KV cache and the weights that are not quantised. By default
            float32 on the CPU; on a GPU that of the weights, or float16 if they are in blocks.
        context: How many tokens the cache holds. By default the model's limit, up to 4,096.
        progress: Is called with the bytes that this rank has loaded so far, and the total.
    """
    if not isinstance(pipe, Pipeline):
        raise TypeError(f"pipe must be a Pipeline, not {type(pipe).__name__}")
    checkpoint = all_or_none(pipe, lambda: open_checkpoint(model))
    on_gpu = pipe.device != "cpu"
    loading = all_or_none(pipe, lambda: LoadOptions.of(checkpoint, on_gpu, quant, dtype, context))
    return Model(checkpoint, load_decoder(checkpoint, pipe, loading, progress), pipe)


class Model:
    """One rank's shard of a model, and of its KV cache. Every rank must make the same calls."""

    def __init__(self, checkpoint: Checkpoint, decoder: Decoder, pipe: Pipeline) -> None:
        self._checkpoint, self._decoder, self._pipe = checkpoint, decoder, pipe

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer, which is read when it is first needed."""
        return open_tokenizer(self._checkpoint)

    @property
    def context(self) -> int:
        """How many tokens the cache can hold."""
        return self._decoder.context

    @property
    def tokens(self) -> list[int]:
        """The tokens that the cache holds."""
        return list(self._decoder.tokens)

    def generate(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = 512,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        chat: bool = True,
    ) -> Generation:
        """Return an iterator over the pieces of the text that follows a prompt.

        What the cache holds of the prompt's beginning is not computed again; the rest is dropped.

        Args:
            prompt: A text, or messages with a "role" and a "content".
            max_tokens: Where to end if the model does not. None leaves that to the context.
            temperature: 0 always takes the likeliest token. Above that, tokens are drawn.
            top_k, top_p: Draw only among so many, and the fewest of them with this probability.
            seed: Of the draws. By default they differ each time.
            chat: Make a text the user's message, if the model has a chat template.
        """

        def prepare() -> tuple[Prompt, Sampling, Tokenizer]:
            read_each(_CHECKS, (max_tokens, chat))
            return plain_prompt(prompt), Sampling(temperature, top_k, top_p, seed), self.tokenizer

        plain, sampling, tokenizer = all_or_none(self._pipe, prepare)
        require_same(self._pipe, sorted(tokenizer.stop_tokens), "have different tokenizers")
        self._require_same(plain, chat, max_tokens, temperature, top_k, top_p)
        # A template may write the time, which would differ from rank to rank.
        tokens = from_first_rank(
            self._pipe, lambda: encode_prompt(tokenizer, plain, chat, self.context)
        )
        check_length(tokens, self.context)
        source = generate_tokens(self._decoder, self._pipe, tokens, sampling, max_tokens)
        return Generation(tokens, source, tokenizer)

    def logits(self, tokens: Iterable[int]) -> HostArray:
        """Add tokens to the cache. Return the logits after each, as float32 in NumPy."""
        checked = all_or_none(self._pipe, lambda: self._check_tokens(tokens))
        self._require_same(checked)
        return self._decoder.logits(checked)

    def truncate(self, length: int) -> None:
        """Keep only the first tokens in the cache."""
        held = self._decoder.tokens
        if not 0 <= read_each({"length": integer}, [length])[0] <= len(held):
            raise ValueError(f"length is {length}, but the cache holds {len(held):,} tokens")
        del held[length:]

    def clear(self) -> None:
        """Empty the cache."""
        self.truncate(0)

    def __repr__(self) -> str:
        return (
            f"<Model {self._checkpoint.name}, {len(self._decoder.tokens)} of {self.context} tokens>"
        )

    def _check_tokens(self, tokens: Iterable[int]) -> list[int]:
        vocabulary = self._checkpoint.config.vocabulary
        if isinstance(tokens, Sized):
            require_room(len(self._decoder.tokens) + len(tokens), self.context)
        taken = itertools.islice(tokens, self.context + 1)  # An iterator may never end.
        checked = [read_each({"a token": integer}, [token])[0] for token in taken]
        if len(checked) > self.context:
            raise context_full(self.context, "more are needed")
        for token in checked:
            if not 0 <= token < vocabulary:
                raise ValueError(f"token {token} is outside the vocabulary of {vocabulary:,}")
        return checked

    def _require_same(self, *values: object) -> None:
        problem = "were given different prompts or settings, or hold different tokens"
        require_same(self._pipe, (self._decoder.tokens, values), problem)
