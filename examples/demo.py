"""Compiles a small digit classifier, then shows its answers, its kernels and its speed.

train_digits.py wrote the model and the held-out images, and credits their source.
"""

import time
import timeit
from pathlib import Path

import numpy as np

import nnopt

FOLDER = Path(__file__).parent
SHOWN = 8
SHADES = " .:+#"


def main() -> None:
    with np.load(FOLDER / "digits_test.npz") as data:
        images, labels = data["image"], data["label"]

    start = time.perf_counter()
    model = nnopt.compile(FOLDER / "digits.onnx", shapes={"image": images.shape})
    print(f"Compiled digits.onnx in {time.perf_counter() - start:.2f} s.\n")

    predictions = np.asarray(model(images)).argmax(axis=1)
    shades = np.rint(images[:SHOWN, 0] * (len(SHADES) - 1)).astype(int)
    for row in shades.transpose(1, 0, 2):
        print(" " * 10, *("".join(SHADES[shade] for shade in digit) for digit in row))
    print("predicted ", *(f"{digit:^8}" for digit in predictions[:SHOWN]))
    print("label     ", *(f"{digit:^8}" for digit in labels[:SHOWN]))

    correct = int((predictions == labels).sum())
    print(f"\nHeld-out accuracy: {correct / len(labels):.1%} ({correct} of {len(labels)})")

    print("\nKernels in execution order, and the ONNX nodes that each one computes:")
    width = max(len(kernel.name) for kernel in model.kernels)
    for kernel in model.kernels:
        print(f"  {kernel.name:{width}}  {', '.join(kernel.sources)}")

    seconds = float(np.median(timeit.repeat(lambda: model(images), number=1, repeat=100)))
    print(
        f"\nSpeed: {seconds * 1e3:.2f} ms for {len(images)} images, "
        f"or {len(images) / seconds:,.0f} images a second"
    )


if __name__ == "__main__":
    main()
