"""What transformers makes of a model. Only pytest's process imports it, which takes seconds."""

import functools
import shutil

import numpy as np
import pytest
import safetensors.numpy

from support.model_files import load_weights


@functools.cache
def _reference_model(folder):
    torch = pytest.importorskip("torch")
    models = pytest.importorskip("transformers").AutoModelForCausalLM
    model, report = models.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report  # It would make up what it did not find.
    return model.requires_grad_(False)


def reference_logits(folder, tokens):
    """Return those after each token, computed in float32."""
    model = _reference_model(folder)
    return model(pytest.importorskip("torch").tensor([tokens])).logits[0].numpy()


def with_greedy_tokens(folder, prompt, count):
    sequence = list(prompt)
    for _ in range(count):
        sequence.append(int(reference_logits(folder, sequence)[-1].argmax()))
    return sequence


def with_matrices_changed(folder, target, change):
    """Return a copy of a model, in float32."""
    weights = {name: each.astype(np.float32) for name, each in load_weights(folder).items()}
    changed = {name: change(each) for name, each in weights.items() if each.ndim == 2}
    shutil.copy(folder / "config.json", target)
    safetensors.numpy.save_file(weights | changed, target / "model.safetensors", {"format": "pt"})
    return target


def relative_error(logits, expected):
    """The worst of any token: its largest error, over its largest logit."""
    assert logits.shape == expected.shape
    return np.max(abs(logits - expected).max(axis=-1) / abs(expected).max(axis=-1))
