"""Damage that knows nothing of the format."""

NUMBERS = (0, 1, -1, 2, 3, -2, 7, 16, 100, -100, 2**31 - 1, -(2**31), 2**40, 2**63 - 1, -(2**63))
"""For sizes, axes and counts."""


def mutate_bytes(choose, file):
    data = bytearray(file)
    # Nodes come first and types last. The middle is mostly weights, where any bytes will do.
    distance = choose.integer(0, min(len(data) - 1, 400))
    at = choose.one_of((distance, len(data) - 1 - distance))
    match choose.integer(0, 4):
        case 0:
            del data[at : at + choose.one_of((1, 4, len(data)))]
        case 1:
            data.insert(at, choose.integer(0, 255))
        case 2:
            data[at] = choose.integer(0, 255)
        case _:
            data[at] ^= 1 << choose.integer(0, 7)
    return bytes(data)
