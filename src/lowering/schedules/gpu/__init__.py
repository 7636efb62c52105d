"""Schedules for GPUs: the primitives that only they need, and the rules that choose them."""

# Importing a module of primitives registers them.
from nnopt.lowering.schedules import dots as dots
from nnopt.lowering.schedules.gpu import binding as binding
from nnopt.lowering.schedules.gpu import placing as placing
from nnopt.lowering.schedules.gpu import register_tiles as register_tiles
from nnopt.lowering.schedules.gpu import sharing as sharing
from nnopt.lowering.schedules.gpu import staging as staging
from nnopt.lowering.schedules.primitives import rfactor as rfactor
