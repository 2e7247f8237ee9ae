"""JAX fixes its hosts when it starts, so the test runs this file once for each."""

import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

import jgraph as jg
from jgraph.data import ImageFolder, Preprocessing, batches, images

pytestmark = pytest.mark.exhaustive

PIXELS = np.random.default_rng(0).integers(0, 256, (21, 4, 4, 3), np.uint8)


def test_each_host_decodes_only_its_share(tmp_path):
    (tmp_path / "photos").mkdir()
    for number, pixels in enumerate(PIXELS):
        Image.fromarray(pixels).save(tmp_path / "photos" / f"{number:02}.png")
    (tmp_path / "photos" / "21.png").write_text("damaged")
    for host in range(2):
        np.save(tmp_path / f"{host}.npy", PIXELS + np.float64(host))
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "tests.data.test_hosts", tmp_path, str(port)]
    options = {"cwd": Path(__file__).parents[2], "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "0"], **options) as first, subprocess.Popen([*command, "1"], **options) as second:
        try:
            logs = [host.communicate(timeout=300)[1] for host in (first, second)]
        finally:
            first.kill()
            second.kill()
    assert (first.returncode, second.returncode) == (0, 0), logs


def run_host(folder, port, host):
    jax.config.update("jax_platforms", "cpu")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, host, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    mesh = jax.make_mesh((2,), ("hosts",))
    graph = (jg.Stream((None, 4, 4, 3)) << jg.layers.GlobalAveragePool()).build()
    decoded, decode = [], images._decode
    images._decode = lambda source, mode: decoded.append(source) or decode(source, mode)
    photos = batches(graph, ImageFolder(folder / "photos", Preprocessing(scale=1)), labels=np.zeros(22, int))
    whole = photos.select(np.arange(21))

    result = jg.evaluate(graph, whole, mesh=mesh)
    assert result.top1 == np.mean(PIXELS.mean((1, 2)).argmax(-1) == 0)
    # All hosts look at the first image, to see that they have the same data.
    assert {int(path.stem) for path in decoded if isinstance(path, Path)} == {0, *range(host, 21, 2)}
    for data in (whole, batches(graph, folder / "0.npy")):
        np.testing.assert_array_equal(np.concatenate([batch.inputs["x"] for batch in data.shared(mesh)]), PIXELS)
    with pytest.raises(jg.Error, match=r"on host 1, .*21\.png"):
        list(photos.shared(mesh))
    with pytest.raises(jg.Error, match="different data"):
        batches(graph, folder / f"{host}.npy").shared(mesh)


if __name__ == "__main__":
    run_host(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
