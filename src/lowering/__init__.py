"""Lowers `nn` to the `llvm` and `gpu` dialects, by way of `loop`.

A convolution or a matrix product has no lowering of its own. `nn_to_loop` writes its formula as
loops, and `schedules/cpu/contraction.py` or `schedules/gpu/contraction.py` makes those fast.
"""
