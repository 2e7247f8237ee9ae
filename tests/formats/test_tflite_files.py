"""Whole .tflite files: their ends and ways of storing weights, damaged and oversized ones, and published ones."""

import itertools
import sys

import flatbuffers
import ml_dtypes
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import jgraph as jg
from jgraph.errors import FileError, GraphError, UnsupportedError
from jgraph.formats import packing
from tests.support import run_ort
from tests.tflite import (
    Operator,
    Subgraph,
    Tensor,
    constant,
    load,
    model,
    pack,
    run_default,
    run_graph,
    run_micro,
    table,
)

rng = np.random.default_rng(0)
WEIGHTS = rng.normal(size=(4, 8)).astype(np.float32)


def dense(x=None, weight=None, y=None, bias=None):
    inputs = [x or Tensor((1, 8), name="x"), weight or constant(WEIGHTS), bias]
    return Operator("FULLY_CONNECTED", inputs, y or Tensor((1, 4), name="y"), table("FullyConnectedOptions"))


def quantized(batch=1):
    """A convolution and a dense layer, in int8 from end to end."""
    x, hidden = Tensor((batch, 4, 4, 2), "int8", 0.02, -3, name="x"), Tensor((batch, 2, 2, 2), "int8", 0.05, -128)
    scales = np.float32([0.01, 0.02])
    weights = [
        constant(rng.integers(-127, 128, (2, 3, 3, 2)), np.int8, scale=scales),
        constant([50, -70], scale=0.02 * scales),
    ]
    options = table("Conv2DOptions", strideH=2, strideW=2, fusedActivationFunction="ActivationFunctionType.RELU")
    last = dense(hidden, constant(WEIGHTS * 30, np.int8, scale=0.01), Tensor((batch, 4), "int8", 0.1, 5, name="y"))
    return Subgraph([Operator("CONV_2D", [x, *weights], hidden, options), last])


def signature(key, subgraph, made, input_name, output_name):
    ends = made.subgraphs[subgraph]
    inputs, outputs = (
        [table("TensorMap", name=name, tensorIndex=positions[0])]
        for name, positions in ((input_name, ends.inputs), (output_name, ends.outputs))
    )
    return table("SignatureDef", signatureKey=key, subgraphIndex=subgraph, inputs=inputs, outputs=outputs)


def assert_matches(folder, made, shape=(1, 8)):
    data, x = made if isinstance(made, bytes) else pack(made), rng.normal(size=shape).astype(np.float32)
    actual = run_graph(load(folder, data), [x], integer=True)
    np.testing.assert_allclose(actual[0], run_default(data, [x])[0], atol=1e-5)


def test_signatures_name_the_ends_and_choose_the_subgraph(tmp_path):
    made = model(dense(), Operator("NEG", [Tensor((3,))], Tensor((3,))))
    made.signatureDefs = [signature("negate", 1, made, "a", "b"), signature("main", 0, made, "features", "logits")]
    graph, other = load(tmp_path, made), load(tmp_path, made, signature="negate")
    assert (graph.inputs, graph.outputs, other.inputs, other.outputs) == (("features",), ("logits",), ("a",), ("b",))
    with pytest.raises(GraphError, match=r"no signature 'negat'.*'negate'"):
        load(tmp_path, made, signature="negat")


def test_tensors_may_share_a_name_or_have_none(tmp_path):
    made = model(quantized())
    for index, tensor in enumerate(made.subgraphs[0].tensors):
        tensor.name = "same" if index % 2 else None
    x = quantized().inputs[0].sample(rng)
    assert np.array_equal(run_graph(load(tmp_path, made), [x], integer=True), run_default(pack(made), [x]))


def test_a_free_batch_stays_free(tmp_path):
    made = model(dense(Tensor((None, 8), name="x"), y=Tensor((None, 4), name="y")))
    assert load(tmp_path, made).descriptor("y").dims == ("batch", 4)
    assert_matches(tmp_path, made, (5, 8))


def test_a_batch_that_only_claims_to_be_free_is_fixed(tmp_path):
    reshape = Operator("RESHAPE", [Tensor((None, 2, 3), name="x"), [1, 6]], Tensor((1, 6)))
    assert load(tmp_path, model(reshape)).descriptor("x").dims == (1, 2, 3)


def test_a_free_image_size_gets_an_example_that_fits(tmp_path):
    options = table("Pool2DOptions", padding="Padding.VALID", strideH=2, strideW=2, filterHeight=3, filterWidth=3)
    made = model(Operator("MAX_POOL_2D", [Tensor((1, None, None, 2), name="x")], Tensor((1, None, None, 2)), options))
    assert_matches(tmp_path, made, (1, 9, 6, 2))
    assert load(tmp_path, made, shapes={"x": (1, 5, 7, 2)}).descriptor("x").shape == (1, 5, 7, 2)


def test_a_quantized_file_keeps_its_ends_and_weights(tmp_path):
    subgraph = quantized()
    graph = load(tmp_path, model(subgraph))
    x, y = graph.descriptor("x"), graph.descriptor("y")
    assert (x.dtype, x.quantization.zero_point, y.dtype, y.quantization.scale) == (
        np.int8,
        -3,
        np.int8,
        np.float32(0.1),
    )
    assert np.array_equal(graph.weights["y"].codes, subgraph.operators[1].inputs[1].values)


@pytest.mark.parametrize("suffix", [".tflite", ".safetensors"])
def test_a_quantized_file_is_saved_again_unchanged(tmp_path, suffix):
    subgraph = quantized()
    data, x = pack(model(subgraph)), subgraph.inputs[0].sample(rng)
    jg.save(load(tmp_path, data), tmp_path / f"again{suffix}")
    again = jg.load(tmp_path / f"again{suffix}")
    assert np.array_equal(run_graph(again, [x], integer=True), run_default(data, [x]))
    assert again.descriptor("x").quantization.zero_point == -3


def test_weights_after_the_flatbuffer(tmp_path):
    made = model(dense())
    made.buffers[1] = table("Buffer", offset=4096, size=WEIGHTS.nbytes)
    assert_matches(tmp_path, pack(made).ljust(4096, b"\0") + WEIGHTS.tobytes() + b"PK labels follow")


@pytest.mark.parametrize("block_size", [0, 32])
def test_4_bit_weights(tmp_path, block_size):
    codes, scales = rng.integers(-7, 8, (4, 64)).astype(ml_dtypes.int4), rng.uniform(0.05, 0.1, (4, 2))
    weight = Tensor((4, 64), "int4", None if block_size else scales[:, 0], values=packing.pack(codes))
    made = model(
        dense(Tensor((3, 64)), weight, Tensor((3, 4))), Operator("NEG", [constant(scales, np.float16)], Tensor())
    )
    if block_size:
        tensors = made.subgraphs[0].tensors
        details = table("BlockwiseQuantization", scales=len(tensors), zeroPoints=-1, blockSize=block_size)
        kind = "QuantizationDetails.BlockwiseQuantization"
        tensors[1].quantization = table("QuantizationParameters", detailsType=kind, details=details)
        tensors.append(made.subgraphs[1].tensors[0])
    del made.subgraphs[1], made.operatorCodes[1]
    assert_matches(tmp_path, made, (3, 64))


@pytest.mark.parametrize("width", [1, 2], ids=["values", "blocks"])
def test_sparse_weights(tmp_path, width):
    is_kept = rng.random((4, 8 // width)) < 0.5
    whole = WEIGHTS * np.repeat(is_kept, width, 1)
    segments, indices = (
        table("Int32Vector", values=np.int32(values))
        for values in ([0, *is_kept.sum(1).cumsum()], is_kept.nonzero()[1])
    )
    kind = "SparseIndexVector.Int32Vector"
    compressed = table(
        "DimensionMetadata",
        format="DimensionType.SPARSE_CSR",
        arraySegments=segments,
        arrayIndices=indices,
        arraySegmentsType=kind,
        arrayIndicesType=kind,
    )
    levels = [table("DimensionMetadata", denseSize=4), compressed, table("DimensionMetadata", denseSize=width)]
    sparsity = table("SparsityParameters", traversalOrder=[0, 1, 2], blockMap=[1], dimMetadata=levels)
    if width == 1:
        sparsity = table("SparsityParameters", traversalOrder=[0, 1], dimMetadata=levels[:2])
    stored, weight = Tensor((4, 8), values=whole[whole != 0], fields={"sparsity": sparsity}), Tensor((4, 8))
    made = model(Subgraph([Operator("DENSIFY", [stored], weight), dense(weight=weight)]))
    assert np.array_equal(load(tmp_path, made).weights["y"], whole)
    assert_matches(tmp_path, made)


def test_one_error_lists_what_is_missing_and_a_cut_avoids_it(tmp_path):
    layer, a, b = dense(), Tensor((1, 4)), Tensor((1, 4))
    rest = [Operator("Mine", layer.outputs, a), Operator("Mine", [a], b), Operator("UNIQUE", [b], Tensor((4,)))]
    made = model(Subgraph([layer, *rest]))
    with pytest.raises(UnsupportedError, match=r"'Mine' \(2\), 'UNIQUE' \(1\)\. .*outputs="):
        load(tmp_path, made)
    assert load(tmp_path, made, outputs=["y"]).outputs == ("y",)
    with pytest.raises(GraphError, match="nearest names are 'y'"):
        load(tmp_path, made, outputs=["yy"])


def test_without_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert.schema_py_generated", None)
    with pytest.raises(jg.Error, match=r"pip install 'jgraph\[litert\]'"):
        load(tmp_path, model(dense()))


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "not a .tflite"), (b"<!DOCTYPE html>", "not a .tflite"), (b"version https://git-lfs.github.com", "git lfs")],
)
def test_foreign_files(tmp_path, content, message):
    with pytest.raises(FileError, match=message):
        load(tmp_path, content)


def test_truncated_files(tmp_path):
    whole = pack(model(quantized()))
    for length in range(0, len(whole) - 8, 7):
        with pytest.raises(FileError):
            load(tmp_path, whole[:length])


def test_damaged_files_raise_only_jgraphs_errors(tmp_path):
    whole, rng, refused = np.frombuffer(pack(model(quantized())), np.uint8), np.random.default_rng(0), 0
    for _ in range(150):
        damaged = whole.copy()
        damaged[rng.integers(whole.size)] = rng.choice([rng.choice(whole), rng.integers(256)])
        try:
            load(tmp_path, damaged.tobytes())
        except jg.Error:
            refused += 1
    assert refused > 30


@pytest.mark.parametrize(
    ("operator", "message"),
    [
        (dense(weight=Tensor((4, 8), values=WEIGHTS[:3])), "cannot hold"),
        (dense(weight=constant(WEIGHTS * np.nan)), "NaN"),
        (dense(weight=constant(WEIGHTS, np.int8, scale=[1, 2, 3])), "3 scales"),
        (dense(weight=constant(WEIGHTS, np.int8, scale=np.inf)), "not a positive number"),
        (dense(Tensor((1, 8), "int8", 0.1, 200)), "zero point"),
        (dense(Tensor((1, 8), "string")), "type STRING"),
        (Operator("CONV_2D", [Tensor((1, 2, 2, 1))], Tensor()), "malformed"),
        (Operator("NEG", [Tensor((2**30, 2**30))], Tensor()), "limit"),
        (Operator("TILE", [Tensor((1, 1)), [10**6, 10**6]], Tensor()), "limit"),
        (Operator("FILL", [[10**6, 10**6], np.float32(1)], Tensor()), "limit"),
        (Operator("RESIZE_NEAREST_NEIGHBOR", [Tensor((1, 1, 1, 1)), [10**9, 10**9]], Tensor()), "limit"),
        (
            dense(weight=Tensor((10**8, 8), values=WEIGHTS, fields={"sparsity": table("SparsityParameters")})),
            "limit",
        ),
    ],
)
def test_faults_are_named(tmp_path, operator, message):
    with pytest.raises(jg.Error, match=message):
        load(tmp_path, model(operator))


def test_a_tensor_that_nothing_writes(tmp_path):
    add = Operator("ADD", [Tensor((2,)), Tensor((2,), name="ghost")], Tensor((2,)))
    with pytest.raises(GraphError, match="'ghost', which nothing in it writes"):
        load(tmp_path, model(Subgraph([add], inputs=add.inputs[:1])))


@pytest.mark.parametrize(("calls", "last", "message"), [(1, 0, "nests"), (10, 9, "1,000,000 nodes")])
def test_subgraphs_cannot_expand_without_end(tmp_path, calls, last, message):
    def caller(callee):
        tensors = [Tensor((2,)) for _ in range(calls + 1)]
        options = table("StableHLOCompositeOptions", decompositionSubgraphIndex=callee)
        return Subgraph([Operator("STABLEHLO_COMPOSITE", [x], y, options) for x, y in itertools.pairwise(tensors)])

    leaf = Operator("NEG", [Tensor((2,))], Tensor((2,)))
    with pytest.raises(FileError, match=message):
        load(tmp_path, model(*map(caller, [*range(1, 9), last]), leaf))


def test_tables_cannot_share_their_contents_without_end(tmp_path):
    """Ten thousand tensors that are all one table, with a name of 100 kB."""
    made, builder = model(dense()), flatbuffers.Builder()
    shared = made.subgraphs[0].tensors[0]
    shared.name = "x" * 10**5
    offset = shared.Pack(builder)
    shared.Pack = lambda builder: offset
    made.subgraphs[0].tensors += [shared] * 10**4
    builder.Finish(made.Pack(builder), file_identifier=b"TFL3")
    with pytest.raises(FileError, match="limit"):
        load(tmp_path, bytes(builder.Output()))


# The published files whose outputs are floats, with the largest error allowed as a share of the largest output.
TOLERANCES = {
    **dict.fromkeys(("tiny_ic_float", "tiny_ad_float", "mnist_lstm_float", "conformer_float"), 1e-5),
    **dict.fromkeys(("face_detection_sparse_fp16", "selfie_segmentation_fp16"), 1e-4),
    **dict.fromkeys(("tiny_ad_dynamic", "tiny_kws_float", "qwen_fc_blockwise", "ssd_traffic_uint8"), 1e-5),
}
TINY = ("tiny_ic_int8", "tiny_kws_int8", "tiny_ad_int8", "micro_speech_int8", "seanet_conv_16x8")
EXACT = (*TINY, "mobilenet_v1_025_uint8", "movenet_lightning_int8")


def published(data_dir, name):
    """A published file's bytes, its graph, and random inputs."""
    path = data_dir / "tflite" / f"{name}.tflite"
    graph, rng = jg.load(path), np.random.default_rng(0)
    ends = (graph.descriptor(end) for end in graph.inputs)
    return path.read_bytes(), graph, [Tensor(end.shape, end.dtype.name, 1.0).sample(rng) for end in ends]


@pytest.mark.data
@pytest.mark.parametrize("name", [*EXACT, *TOLERANCES])
def test_published_files_match_the_default_interpreter(data_dir, tmp_path, name):
    data, graph, inputs = published(data_dir, name)
    expected, tolerance = run_default(data, inputs), TOLERANCES.get(name, 0)
    jg.save(graph, tmp_path / "again.tflite")
    again = run_default((tmp_path / "again.tflite").read_bytes(), inputs)
    for outputs in (run_graph(graph, inputs, integer=True), again):
        for actual, wanted in zip(outputs, expected, strict=True):
            np.testing.assert_allclose(
                actual, wanted, rtol=0, atol=tolerance * abs(wanted.astype(float)).max(), strict=True
            )


@pytest.mark.data
@pytest.mark.parametrize("name", TINY)
def test_published_files_match_tflite_micro(data_dir, name):
    data, graph, inputs = published(data_dir, name)
    assert np.array_equal(run_graph(graph, inputs, integer=True, target="litert-micro"), run_micro(data, inputs))


@pytest.mark.data
def test_a_fused_int8_lstm_is_close(data_dir, tmp_path):
    """The engine's gates work in 16-bit fixed point, and jgraph's in float."""
    path = data_dir / "tflite" / "mnist_lstm_int8.tflite"
    data, _, inputs = published(data_dir, "mnist_lstm_int8")
    cut = schema.ModelT.InitFromPackedBuf(data)
    cut.subgraphs[0].outputs, cut.signatureDefs = cut.subgraphs[0].operators[0].outputs, None
    (states,) = run_graph(load(tmp_path, cut), inputs, integer=True)
    gaps = abs(states.astype(int) - run_default(pack(cut), inputs)[0])
    assert gaps.max() <= 1
    jg.save(jg.load(path), tmp_path / "again.tflite")
    again = run_default((tmp_path / "again.tflite").read_bytes(), inputs)
    assert abs(again[0].astype(int) - run_default(data, inputs)[0]).max() <= 2


@pytest.mark.data
@pytest.mark.parametrize("name", ["tiny_ic_float", "mnist_lstm_float", "conformer_float", "selfie_segmentation_fp16"])
def test_published_float_files_save_as_onnx(data_dir, tmp_path, name):
    data, graph, inputs = published(data_dir, name)
    jg.save(graph, tmp_path / "model.onnx")
    actual = run_ort(tmp_path / "model.onnx", dict(zip(graph.inputs, inputs)))
    np.testing.assert_allclose(actual, run_default(data, inputs)[0], atol=1e-4)
