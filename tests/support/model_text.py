"""A tiny tokenizer, as a folder's files and as a GGUF file's metadata."""

import json

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # The last ids, in this order.
SIZE = 300
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# Ġ is a space, and Ċ a newline.
MERGES = (
    "Ġ t,h e,Ġt he,i n,e r,Ġ a,o n,r e,s t,a n,o r,l l,e ll,H ell,Hell o,Ġ w,Ġw or,l d,Ġwor ld,"
    "u s,us er,a s,i st,an t,Ġ Ġ,ĠĠ ĠĠ,Ċ Ċ,1 2,12 3,3 4,Ġ 1,' s,Ã ©,in g,Ġ i,Ġi s,Ġ o,Ġo f,"
    "( ),. Ċ,o H"
)
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


def byte_letters():
    """Return the letter that stands for each byte in a byte-level vocabulary."""
    spare = iter(range(256, 512))
    visible = [chr(byte).isprintable() and byte != ord(" ") for byte in range(256)]
    return [chr(byte if visible[byte] else next(spare)) for byte in range(256)]


def save_tokenizer(folder):
    """Write a byte-level BPE of `SIZE` ids with a ChatML template. Byte N is token N."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    merges = [tuple(merge.split()) for merge in MERGES.split(",")]
    pieces = byte_letters() + [left + right for left, right in merges]
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    assert tokenizer.get_vocab_size() == SIZE
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|endoftext|>",
        "eos_token": "<|im_end|>",
        "chat_template": CHATML,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def gguf_metadata(folder, vocabulary=0):
    """Return the tokenizer.* keys that llama.cpp's converter writes for a byte-level tokenizer.

    It must cut words as GPT-2 or SmolLM does. The tokens are padded up to `vocabulary`.
    """
    described = json.loads((folder / "tokenizer.json").read_bytes())
    settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    tokens = {token: (piece, NORMAL) for piece, token in described["model"]["vocab"].items()}
    for added in described["added_tokens"]:
        tokens[added["id"]] = (added["content"], CONTROL if added["special"] else USER_DEFINED)
    count = max(vocabulary, max(tokens) + 1)
    listed = [tokens.get(token, (f"[PAD{token}]", UNUSED)) for token in range(count)]
    pieces = [piece for piece, _ in listed]
    merges = described["model"]["merges"]
    metadata = {
        "ggml.model": "gpt2",
        "ggml.pre": "smollm" if "Digits" in str(described["pre_tokenizer"]) else "gpt-2",
        "ggml.tokens": pieces,
        "ggml.token_type": [kind for _, kind in listed],
        "ggml.merges": [merge if isinstance(merge, str) else " ".join(merge) for merge in merges],
        "ggml.add_bos_token": settings.get("add_bos_token", False),
    }
    for role, name in {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}.items():
        if piece := settings.get(f"{name}_token"):
            metadata[f"ggml.{role}_token_id"] = pieces.index(piece)
    if "chat_template" in settings:
        metadata["chat_template"] = settings["chat_template"]
    return {f"tokenizer.{key}": value for key, value in metadata.items()}
