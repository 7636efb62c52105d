from nnopt.dialects import loop


def stays_in_words(nest):
    return not any(x.lookups for x in nest.walk() if isinstance(x, loop.AccessOp)) and all(
        loop.dtype_of(x).kind != "f" for op in nest.body.walk() for x in op.results
    )
