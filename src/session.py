"""Stored pickles name this module as the home of sessions and their options."""

from nnopt.compat.onnxruntime.interface import *  # noqa: F403
