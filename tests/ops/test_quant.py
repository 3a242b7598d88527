"""The block formats against gguf, and against bytes worked out by hand."""

import numpy as np
import pytest
from support.op_arrays import ENCODED, Array, magnitudes, rounding_edges
from support.op_bounds import assert_same
from support.op_harness import library_on, run

from allreduce.quant import FORMATS

every_format = pytest.mark.parametrize("name", FORMATS)
every_quantiser = pytest.mark.parametrize("name", ENCODED)


@pytest.fixture(scope="module")
def references():
    for package in ("torch", "scipy", "gguf"):
        pytest.importorskip(package)
    from support import op_references

    return op_references


@pytest.fixture(autouse=True)
def _quiet_numpy():
    with np.errstate(all="ignore"):
        yield


@every_format
def test_any_bytes_decode_as_in_gguf(references, name):
    block = FORMATS[name]
    sizes = references.gguf.GGML_QUANT_SIZES[references.gguf.GGMLQuantizationType[name.upper()]]
    assert (block.name, block.values, block.nbytes) == (name, *sizes)
    data = np.random.default_rng(0).integers(256, size=(1024, block.nbytes), dtype=np.uint8)
    data[:256, 0] = np.arange(256)  # Every scale of the FP4 formats.
    assert_same(block.decode(data), references.decode(data, name), bitwise=False)


@every_quantiser
@pytest.mark.parametrize("fill", [magnitudes, rounding_edges])
def test_values_encode_as_in_ggml(references, name, fill):
    block = FORMATS[name]
    values = Array((1000, block.values), fill=fill).build(np.random.default_rng(0))
    assert_same(block.encode(values), references.encode(values, name))


def test_nvfp4_rounds_every_scale_as_ggml_does(references):
    steps = np.arange(0x3A000000, 0x44800000, 1 << 18, dtype=np.uint32)  # From 2**-11 to 1024.
    peaks = 6 * np.concatenate([steps - 1, steps, steps + 1]).view(np.float32)
    values = np.repeat(peaks, 64).reshape(-1, 64)
    assert_same(FORMATS["nvfp4"].encode(values), references.encode(values, "nvfp4"))


@every_format
def test_no_blocks(name):
    block = FORMATS[name]
    data, values = np.empty((0, block.nbytes), np.uint8), np.empty((0, block.values), np.float32)
    assert_same(block.decode(data), values)
    if block.encode:
        assert_same(block.encode(values), data)


@pytest.mark.parametrize(
    ("name", "first_values", "first_bytes"),
    [
        ("q8_0", [127, 0.5, -0.5, 2.5, 0.49999997], "003c 7f 01 ff 03 00"),
        ("q4_0", [-8, 8, 0.5, -0.5], "003c 80 8f 89 88"),
        ("q4_0", [8, -8], "00bc 80 8f"),
        ("q4_0", [-0.0], "0080 88"),
        ("q1_0", [-64, 32, -0.0, -32], "003c f6 ff"),
        ("mxfp4", [6, -0.25, -0.75, 5, -0.26], "7f 07 00 09 06 09"),
        ("mxfp4", [255.99998], "85 06"),  # Its logarithm rounds to 8.
        ("mxfp4", [2.0**-126], "00 04"),
        ("mxfp4", [0], "00 00"),
        ("nvfp4", [6, -3], "38000000 07 0d"),
        ("nvfp4", [6 * 248], "7e000000 05"),
        ("nvfp4", [-1e30], "7e000000 00"),  # In F32 every code is as far from it as the first.
    ],
)
def test_blocks_worked_out_by_hand(device, name, first_values, first_bytes):
    values = np.zeros(FORMATS[name].values, np.float32)
    values[: len(first_values)] = first_values
    data = run(library_on(device), "quantize", values, name).data
    assert data.tobytes().hex().startswith(first_bytes.replace(" ", ""))


@every_quantiser
def test_a_value_that_is_not_finite_spoils_only_its_block(device, name):
    library = library_on(device)
    values = np.random.default_rng(0).standard_normal((7, FORMATS[name].values), np.float32)
    clean = run(library, "quantize", values, name).data
    values[[1, 3, 5], [0, 17, -1]] = np.inf, np.nan, -np.inf
    blocks = run(library, "quantize", values, name)
    assert_same(blocks.data[::2], clean[::2])
    if "fp4" not in name:
        assert not np.isfinite(run(library, "dequantize", blocks)[1::2]).any()
