"""Bringing each form of a TensorFlow model to one: a graph whose variables are constants."""

from __future__ import annotations

import traceback
from collections.abc import Sequence

from nnopt.errors import Error, ModelError
from nnopt.importers.tensorflow.library import quietly, tensorflow
from nnopt.importers.tensorflow.sources.frozen import Frozen
from nnopt.importers.tensorflow.sources.functions import freeze_function
from nnopt.importers.tensorflow.sources.keras_models import freeze_keras, freeze_keras_file
from nnopt.importers.tensorflow.sources.messages import cause_of, parse_message, read_message
from nnopt.importers.tensorflow.sources.saved_models import freeze_saved_model
from nnopt.sources import Serialized
from nnopt.sources.resolved import ResolvedSource
from nnopt.sources.sniff import Format
from nnopt.support.files import Watch, unwatched

__all__ = ["Frozen", "freeze"]


def freeze(
    resolved: ResolvedSource,
    signature: str | None = None,
    outputs: Sequence[str] | None = None,
    watch: Watch = unwatched,
) -> Frozen:
    """The graph keeps whatever `outputs` names, even if the model's own outputs do not need it."""
    source, found, path, tf = resolved.given, resolved.format, resolved.path, tensorflow()
    try:
        with quietly(), tf.device("CPU"):
            if isinstance(source, Serialized):
                return Frozen(parse_message(source.data, tf.compat.v1.GraphDef, "the model"))
            if found == Format.GRAPH_DEF:
                return Frozen(read_message(path, tf.compat.v1.GraphDef) if path else source)
            if found == Format.KERAS:
                wanted = outputs or ()
                return (
                    freeze_keras_file(path, wanted, watch) if path else freeze_keras(source, wanted)
                )
            if path:
                return freeze_saved_model(path, signature, outputs or (), watch)
            return freeze_function(source)
    except (Error, MemoryError):
        raise
    except Exception as error:  # TensorFlow raises every kind, and a live model is anyone's code.
        if _is_ours(error):
            raise
        subject = source if path else "the model"
        raise ModelError(f"TensorFlow cannot freeze {subject}: {cause_of(error)}") from error


def _is_ours(error: Exception) -> bool:
    """Whether nnopt's own code raised it, and not TensorFlow or the model."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return str(frame.f_globals.get("__name__")).startswith("nnopt.")
