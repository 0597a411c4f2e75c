"""For the tests of speculation on each device."""

import json

from tests.support.toy import OWN_SIZES, edit_config, save_toy


def outputs(llm, *arguments):
    return [
        (each.token_ids, each.text, each.logprobs, each.finish_reason)
        for result in llm.generate(*arguments)
        for each in result.outputs
    ]


def save_predicting_toy(folder, family, **config):
    """A toy of three layers, whose last is then made its MTP layer, under the published names."""
    import torch
    from safetensors.torch import load_file, save_file

    if family == "qwen4_exp":
        config["layer_types"] = [*OWN_SIZES[family]["layer_types"], "full_attention"]
    folder = save_toy(folder, family, num_hidden_layers=3, **config)
    tensors, saved = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    hidden, dtype = saved["hidden_size"], tensors["lm_head.weight"].dtype
    if family == "qwen4_exp":
        tensors = {name.replace("model.layers.2.", "mtp.layers.0."): each for name, each in tensors.items()}
        shapes = {f"mtp.fc_{name}.weight": (hidden, hidden) for name in ("embedding", "hidden")}
        shapes["mtp.pre_fc_norm_embedding.weight"] = (hidden,)
        shapes["mtp.pre_fc_norm_hidden.weight"] = (saved["hc_count"] * hidden,)
        mixer = "model.hyper_connection_mixer"
        shapes |= {"mtp" + name[5:]: each.shape for name, each in tensors.items() if name.startswith(mixer)}
    else:
        shapes = {f"model.layers.2.{name}norm.weight": (hidden,) for name in ("e", "h", "shared_head.")}
        shapes["model.layers.2.eh_proj.weight"] = (hidden, 2 * hidden)
    for name, shape in shapes.items():
        values = torch.randn(shape)
        tensors[name] = (values * shape[1] ** -0.5 if len(shape) > 1 else 1 + 0.3 * values).to(dtype)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    by_layer = {key: each[:2] for key, each in saved.items() if key.endswith("_types") and each}
    return edit_config(folder, num_hidden_layers=2, **by_layer)
