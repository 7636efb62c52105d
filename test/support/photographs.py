"""The photographs that come with scikit-image and scikit-learn, as inputs of ImageNet models."""

import numpy as np
import pytest

from bench.real_inputs import middle_square

CALIBRATION = (
    *("astronaut", "rocket", "stereo_motorcycle", "hubble_deep_field", "retina", "camera"),
    *("immunohistochemistry", "brick", "grass", "moon", "coins", "clock", "cell", "page"),
    *("text", "microaneurysms"),
)
HELD_OUT = ("chelsea", "coffee", "gravel", "china.jpg", "flower.jpg")

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def photograph(name, size=224):
    """The middle square of a photograph, as a normalised batch of one."""
    pytest.importorskip("skimage", reason="pip install scikit-image")
    from skimage import data

    if name.endswith(".jpg"):
        datasets = pytest.importorskip("sklearn.datasets", reason="pip install scikit-learn")
        image = datasets.load_sample_image(name)
    else:
        image = getattr(data, name)()
        image = image[0] if isinstance(image, tuple) else image
    return np.float32((middle_square(image, size) - MEAN[:, None, None]) / DEVIATION[:, None, None])


def snr(exact, approximate):
    """In decibels."""
    error = np.float64(approximate) - exact
    with np.errstate(divide="ignore"):
        return 10 * np.log10(np.sum(np.float64(exact) ** 2) / np.sum(error**2))
