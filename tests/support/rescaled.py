"""Checkpoints that compute what another does, with some weights scaled up and others scaled down."""

import shutil

from safetensors.torch import load_file, save_file

ATTENTION = "model.layers.0.self_attn."


def rows(*index):
    return (slice(*index),)


def columns(*index):
    return (slice(None), slice(*index))


def rescaled(source, folder, changes, exponent, prefix=ATTENTION):
    """Each change is (the tensor's name after `prefix`, 1 to multiply or -1 to divide, an index)."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model.safetensors"))
    tensors = {name: each.clone() for name, each in load_file(source / "model.safetensors").items()}
    for name, direction, *indices in changes:
        for index in indices or [...]:
            tensors[prefix + name][index] *= 2.0 ** (direction * exponent)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


VALUES = [("v_proj.weight", 1), ("o_proj.weight", -1)]
KEYS = [("k_proj.weight", 1), ("q_proj.weight", -1)]
# For toys with heads of 12 dimensions and three queries to a key.
VALUE_CHANNEL = [("v_proj.weight", 1, rows(5, 6)), ("o_proj.weight", -1, columns(5, 36, 12))]
