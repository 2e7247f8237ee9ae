"""Stand-in data for the notebooks: random crops of the photos that scikit-image and scikit-learn ship.

They come from a few scenes only, so the figures that they give flatter a model. Use your own photos where you can.
"""

import numpy as np
from PIL import Image
from skimage import data
from sklearn.datasets import load_sample_images

import jgraph as jg


def crops(graph: jg.Graph, count: int, seed: int = 0) -> np.ndarray:
    """Random crops, preprocessed as a model of the zoo asks."""
    scenes = [data.chelsea(), data.coffee(), data.astronaut(), data.rocket(), *load_sample_images().images]
    preprocess = jg.data.Preprocessing.of(graph).fitted(graph.descriptor(graph.inputs[0]))
    rng, images = np.random.default_rng(seed), []
    for index in range(count):
        scene = scenes[index % len(scenes)][:, :: rng.choice([1, -1])]
        side = int(min(scene.shape[:2]) * rng.uniform(0.5, 1))
        top, left = (rng.integers(size - side + 1) for size in scene.shape[:2])
        images.append(preprocess(Image.fromarray(scene[top : top + side, left : left + side])))
    return np.stack(images)
