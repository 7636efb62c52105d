"""Real inputs for the models: English text, and scikit-image's photographs.

Quantization's error depends on the data, and random tokens or pixels do not have its outliers.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.models import Arrays

TEXTS = (
    "The committee met on Tuesday to discuss the budget, but nobody could agree on how much should "
    "be spent on repairing the old bridge. After three hours, the mayor proposed a vote. Two "
    "members walked out, saying that the engineers' report had reached them only that morning, and "
    "that the town could not afford to borrow again so soon after building the new school. The "
    "others stayed until midnight. In the end they approved a smaller sum, enough to keep one lane "
    "open through the winter, and asked the county to pay for the rest. Shopkeepers on the far "
    "side of the river, who have lost a third of their customers since the spring, were not "
    "impressed.",
    "How do I reset my password if I no longer have access to my email?",
    "Photosynthesis converts light into chemical energy, which plants store as sugar. It takes "
    "place in chloroplasts, and releases oxygen as a by-product.",
    "Great little restaurant! We waited 20 minutes for a table, but the soup was worth it.",
    "Cheap flights from Lisbon to Oslo",
)
"""The first is the longest, and fills the 128 tokens at which the models are timed."""

PHOTOGRAPHS = ("chelsea", "coffee", "astronaut", "rocket")

_TOKENS = 128


def sentences() -> list[Arrays]:
    """Each text as a batch of one, in the vocabulary of BERT, which minilm shares."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    file = hf_hub_download("google-bert/bert-base-uncased", "tokenizer.json")
    tokenizer = Tokenizer.from_file(file)
    tokenizer.enable_truncation(_TOKENS)
    rows = (np.array([tokenizer.encode(text).ids], np.int64) for text in TEXTS)
    return [
        {"input_ids": x, "attention_mask": np.ones_like(x), "token_type_ids": np.zeros_like(x)}
        for x in rows
    ]


def vit_photographs() -> list[Arrays]:
    from skimage import data

    images = (middle_square(getattr(data, name)(), 224) for name in PHOTOGRAPHS)
    return [{"pixel_values": (2 * x - 1).astype(np.float32)} for x in images]


def middle_square(image: NDArray[Any], size: int) -> NDArray[Any]:
    """Crop and resize an image to a batch of one, with channels first and values from 0 to 1."""
    from skimage import color, transform

    side = min(image.shape[:2])
    top, left = ((length - side) // 2 for length in image.shape[:2])
    square = transform.resize(image[top : top + side, left : left + side], (size, size))
    pixels = square if square.ndim == 3 else color.gray2rgb(square)
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None])


REAL_INPUTS = {"minilm": sentences, "bert": sentences, "vit": vit_photographs}
