"""Seeded damage to sound input, as bytes or as a tree of values."""

import copy
import random

ODD_VALUES = [None, True, 0, -1, 2**31, 2**63, -(2**64), 0.5, 1e308, "", "\0", "\ud800", "x" * 2000, "INT8"]
ODD_VALUES += [[], [[]], [None], [-1], [2**62, 2**62], [0, 2**40], {}, {"": {}}]
ODD_BYTES = [b"\0", b"\xff", b"\x80" * 9, b"\n", b"\r", b"\t", b"\xef\xbb\xbf", b"9" * 30, b"1e999", b"-"]
ODD_BYTES += [bytes([each]) for each in b"\"'\\[]{}:,&*!|>%#?"] + [b"\\ud800", b"!!binary ", b"<<: ", b"---"]


def damaged_bytes(data, count):
    draws = random.Random(data)
    for _ in range(count):
        damaged = bytearray(data)
        for _ in range(draws.randint(1, 3)):
            start, other = (draws.randrange(len(damaged) + 1) for _ in range(2))
            patch = draws.choice(
                [draws.randbytes(1), draws.choice(ODD_BYTES), damaged[other : other + 12], b""]
            )
            damaged[start : start + draws.choice([0, 1, 1, len(patch), 8])] = patch
        yield bytes(damaged)


def damaged_trees(tree, count):
    draws = random.Random(0)
    for _ in range(count):
        damaged = copy.deepcopy(tree)
        owner, key = draws.choice(list(_places(damaged)))
        if draws.random() < 0.15:
            del owner[key]
        else:
            owner[key] = draws.choice(ODD_VALUES)
        yield damaged


def _places(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ():
        yield tree, key
        yield from _places(tree[key])
