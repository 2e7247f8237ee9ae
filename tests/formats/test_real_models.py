"""Other people's ONNX files: they load, match ONNX Runtime, and quantize into files that it runs."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image, ImageDraw
from scipy.signal import stft

import jgraph as jg
from jgraph.formats.onnx import to_model
from jgraph.quantization.preparation import prepare
from tests.ops.running import assert_close
from tests.support import run_ort, sqnr

# ONNX Runtime's sigmoid gives multiples of 2^-24, which shows where a detector finds nothing and all scores are tiny.
SIGMOID_ERROR = 2.0**-22

# Each model, with other input shapes where its sizes are dynamic.
MODELS = {
    "cifar10_cnn_winml": {"modelInput": (3, 3, 32, 32)},
    "fastestdet": None,
    "gtcrn": None,
    "magika_v3_3": {"bytes": (2, 2048)},
    "mnist_cntk": None,
    "mnist_qlinear_int8": None,
    "nnsplit_bilstm": {"input": (3, 21)},
    "ppocrv3_det": {"x": (2, 3, 96, 160)},
    "silero_vad": {"input": (3, 288), "state": (2, 3, 128)},
    "squeezenet_fp16": None,
    "style_candy": {"inputImage": (2, 3, 720, 720)},
    "super_resolution": {"input": (2, 1, 224, 224)},
    "ultraface_rfb320": None,
    "yunet_n_320": None,
    "yunet_s_dynamic": {"input": (2, 3, 96, 160)},
}


def sample(data_dir, name, shapes=None, seed=0):
    rng, specs = np.random.default_rng(seed), json.loads((data_dir / "onnx/inputs.json").read_text())[f"{name}.onnx"]
    inputs = {
        key: np.asarray(rng.uniform(spec["low"], spec["high"], (shapes or {}).get(key, spec["shape"])), spec["dtype"])
        for key, spec in specs.items()
    }
    if name == "silero_vad" and shapes:
        inputs["sr"] = np.array(8000)
    if name == "ppocrv3_det":
        # It finds no text in noise, and then its output is only rounding error.
        height, width = inputs["x"].shape[2:]
        page = Image.new("RGB", (width, height), "white")
        ImageDraw.Draw(page).text((8 + seed, 30), "Hello, world", "black", font_size=24)
        inputs["x"] = inputs["x"] / 20 + np.asarray(page, np.float32).transpose(2, 0, 1) / 64 - 2
    return inputs


def by_name(results, graph):
    results = results if isinstance(results, dict) else {graph.outputs[0]: results}
    return [np.asarray(results[name]) for name in graph.outputs]


def assert_matches(path, graph, inputs, tolerance=1e-4):
    # Another tool's 8-bit weights saturate the default kernels on a CPU without VNNI.
    config = {"session.x64quantprecision": "1"}
    expected = by_name(run_ort(path, inputs, config=config), graph)
    assert_close(by_name(jg.compile(graph)(inputs), graph), expected, tolerance, SIGMOID_ERROR)
    assert_close(by_name(run_ort(graph, inputs, config=config), graph), expected, tolerance)


@pytest.mark.data
@pytest.mark.parametrize("name", MODELS)
def test_matches_onnx_runtime(data_dir, name):
    path = data_dir / f"onnx/{name}.onnx"
    graph = jg.load(path)
    # ONNX Runtime's CPU computes a half-precision model in float32, and jgraph rounds after each layer.
    tolerance = 1e-2 if "fp16" in name else 1e-4
    for shapes in (None, MODELS[name]) if MODELS[name] else (None,):
        assert_matches(path, graph, sample(data_dir, name, shapes), tolerance)


@pytest.mark.data
@pytest.mark.parametrize("name", [name for name in MODELS if "int8" not in name and "fp16" not in name])
def test_preparing_for_quantization_keeps_the_function(data_dir, name):
    path, inputs = data_dir / f"onnx/{name}.onnx", sample(data_dir, name)
    prepared = prepare(jg.load(path), jg.Recipe(), None).graph
    assert_close(*(by_name(run_ort(model, inputs), prepared) for model in (prepared, path)), 1e-4, SIGMOID_ERROR)


@pytest.mark.data
@pytest.mark.parametrize("name", ["magika_v3_3", "mnist_cntk", "nnsplit_bilstm", "silero_vad", "squeezenet_fp16"])
def test_quantizes_into_a_file_that_onnx_runtime_runs(data_dir, name, tmp_path):
    graph = jg.load(data_dir / f"onnx/{name}.onnx")
    quantized = jg.quantize(graph, [sample(data_dir, name, seed=seed) for seed in range(1, 5)])
    jg.save(quantized, path := tmp_path / "int8.onnx")
    stored = onnx.load(path).graph.initializer
    integer = sum(len(tensor.raw_data) for tensor in stored if tensor.data_type in (tensor.INT8, tensor.INT16))
    assert integer > 0.9 * sum(len(tensor.raw_data) for tensor in stored)
    inputs = sample(data_dir, name, MODELS[name])
    simulated = by_name(jg.compile(quantized)(inputs), graph)
    shipped = by_name(run_ort(path, inputs, config={"session.x64quantprecision": "1"}), graph)
    original = by_name(run_ort(data_dir / f"onnx/{name}.onnx", inputs), graph)
    # Ties may round either way, so the file need only be closer to the simulation than the float model is.
    assert min(map(sqnr, simulated, shipped)) > min(map(sqnr, simulated, original))


@pytest.mark.data
def test_a_detector_with_suppression(data_dir):
    path = data_dir / "detectors/yolox_nano_nms.onnx"
    graph = jg.load(path)
    photo = sorted((data_dir / "photos/calibration").rglob("*.[jJ]*"))[1]
    pixels = np.asarray(Image.open(photo).convert("RGB").resize((416, 416)), np.float32)
    inputs = {graph.inputs[0]: pixels[None, ..., ::-1].transpose(0, 3, 1, 2).copy()}
    assert by_name(run_ort(path, inputs), graph)[0].size
    assert_matches(path, graph, inputs)


@pytest.mark.pretrained
def test_a_voice_with_ops_that_jgraph_lacks():
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    graph = jg.load(path)
    quantized = to_model(jg.quantize(graph, recipe="w8"))
    onnx.checker.check_model(quantized, full_check=True)
    assert quantized.ByteSize() < 0.3 * Path(path).stat().st_size
    # The first and last scale are those of the noise.
    ids = np.random.default_rng(0).integers(3, 100, (1, 40))
    inputs = {"input": ids, "input_lengths": np.array([40]), "scales": np.float32([0, 1, 0])}
    expected = run_ort(path, inputs)
    assert sqnr(expected, run_ort(graph, inputs)) > 60
    # Rounded weights shift the wave's phase, which cannot be heard, so its spectrum is compared.
    assert sqnr(*(abs(stft(wave.ravel(), nperseg=512)[2]) for wave in (expected, run_ort(quantized, inputs)))) > 10


@pytest.mark.pretrained
def test_a_sentence_encoder_at_two_sizes():
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    graph = jg.load(path)
    for shape in ((1, 7), (3, 20)):
        ids = np.random.default_rng(0).integers(1000, 30000, shape)
        mask = (np.arange(shape[1]) < 5 + 4 * np.arange(shape[0])[:, None]).astype(np.int64)
        assert_matches(path, graph, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})


@pytest.mark.parametrize("name", ["bvlc_alexnet", "inception_v2", "shufflenet"])
def test_onnxs_bundled_models_load_and_export(name):
    path = Path(onnx.__file__).parent / f"backend/test/data/light/light_{name}.onnx"
    graph = jg.load(path)
    assert graph.descriptors[graph.outputs[0]].shape == (1, 1000)
    onnx.checker.check_model(to_model(graph), full_check=True)
