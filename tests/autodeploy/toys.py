"""Any causal architecture of transformers at toy size, with random weights."""

import dataclasses

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

ARCHITECTURES = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
VOCABULARY = 300
MOST_PARAMETERS = 40e6


def _sizes(table):
    return {name: value for names, value in table.items() for name in names.split()}


# Windows and chunks are shorter than the prompts, so that they show.
SIZES = _sizes(
    {
        "vocab_size vocab_size_per_layer_input unpadded_vocab_size": VOCABULARY,
        "hidden_size n_embd d_model emb_dim embedding_size embedding_dim word_embed_proj_dim lru_width": 64,
        "input_embedding_size output_embedding_size attention_hidden_size": 64,
        "intermediate_size ffn_dim n_inner d_inner dff d_ff dim_ff decoder_ffn_dim encoder_ffn_dim": 96,
        "ffn_hidden_size intermediate_size_mlp dense_intermediate_size feed_forward_size": 96,
        "moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size": 32,
        "shared_intermediate_size moe_shared_expert_intermediate_size": 32,
        "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth num_blocks": 4,
        "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads": 4,
        "attention_heads": 4,
        "num_key_value_heads num_kv_heads": 2,
        "head_dim d_head dim_head kv_channels v_head_dim global_head_dim": 16,
        "qk_rope_head_dim qk_nope_head_dim rotary_dim": 8,
        "kv_lora_rank q_lora_rank o_lora_rank": 32,
        "num_experts num_local_experts n_routed_experts moe_num_experts": 8,
        "num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts": 2,
        "n_group topk_group first_k_dense_replace num_dense_layers": 1,
        "max_position_embeddings n_positions max_seq_len max_target_positions context_length": 256,
        "sliding_window window_size attention_window_size attention_chunk_size local_attention": 16,
        "index_topk": 16,
        "index_n_heads": 32,  # With few, the indexer's scores tie at 0, and its choice is arbitrary.
        "linear_num_key_heads linear_num_value_heads linear_num_heads": 4,
        "index_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim": 16,
        "mamba_d_state state_size ssm_state_size mamba_d_head mamba_head_dim hidden_size_per_layer_input": 16,
        "mamba_n_heads mamba_num_heads": 8,
        "mamba_n_groups n_groups": 1,
        "mamba_chunk_size chunk_size": 16,
        "mamba_d_ssm": 128,
        "num_kv_shared_layers num_nextn_predict_layers": 0,
        "is_decoder causal": True,
    }
)
# What the sizes above leave inconsistent, or would leave untested.
OWN_SIZES = {
    "blt": {"encoder_hash_byte_group_vocab": 100, "hidden_size_global": 64, "cross_attn_k": 1},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "bailing_hybrid": {"layer_group_size": 2},
    "bamba": {"attn_layer_indices": [1, 3]},
    "dory": {"initializer_range": 1.0},  # It divides scales by this, and then rounding alone shows.
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "dots1": {"n_shared_experts": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8, "num_key_value_heads": 4, "zero_expert_num": 2},
    "mamba2": {"num_heads": 8},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "local_attn_chunk_length": 16},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 6,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
    },
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
    "whisper": {"begin_suppress_tokens": None},  # Its default is refused.
}


class NotRunnable(Exception):
    """transformers itself cannot run the architecture at this size."""


def save_toy(model_type, folder, **changes):
    """Returns the model, as transformers loads it with its plainest attention."""
    problem = None
    for more in {}, {"num_key_value_heads": 4}:
        try:
            return _save(model_type, folder, SIZES | more | OWN_SIZES.get(model_type, {}), changes)
        except Exception as error:
            problem = problem or error
    raise NotRunnable(f"{type(problem).__name__}: {' '.join(str(problem).split())[:200]}") from problem


def _save(model_type, folder, sizes, changes):
    kind = transformers.CONFIG_MAPPING[model_type]
    config = kind(**_shrunk(kind, sizes) | changes)
    with torch.device("meta"):
        count = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if count > MOST_PARAMETERS:
        raise ValueError(f"it still has {count / 1e6:.0f} million parameters")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and "A_log" not in name:
            parameter.data.normal_(std=0.12)
        elif parameter.is_floating_point():
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    if model.config.model_type != config.model_type:  # The text model of a larger one.
        config.architectures = [type(model).__name__]
        config.save_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", experts_implementation="eager"
    )
    if not true_logprobs(model, list(range(10, 90))).isfinite().any(dim=1).all():
        raise ValueError("its logits are not finite")
    return model


def _shrunk(kind, sizes):
    fields = {field.name: field.default for field in dataclasses.fields(kind)}
    values = {name: sizes[name] for name in fields if name in sizes}
    # Special tokens are the first few ids.
    ids = [name for name in fields if name.endswith(("token_id", "token_index")) and fields[name] is not None]
    values |= {
        name: number
        for number, name in enumerate(ids)
        if name not in sizes and not (isinstance(fields[name], int) and fields[name] < 10)
    }
    for name in kind.sub_configs:
        if name not in sizes and (inner := getattr(kind(), name, None)) is not None:
            values[name] = (
                _shrunk(type(inner), sizes) | {"model_type": inner.model_type}
                if inner.model_type
                else _shrunk(type(inner), sizes)
            )
    return values


def true_logprobs(model, ids):
    with torch.inference_mode():
        return model(input_ids=torch.tensor([ids]), use_cache=False).logits[0].float().log_softmax(-1)
