"""GGUF's name for each module of the original checkpoints."""

import re

_WHOLE_MODEL = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.embedding_norm": "token_embd_norm output_norm",
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    "transformer.wte": "token_embd",
    "transformer.wpe": "position_embd",
    "transformer.ln_f": "output_norm",
    "embeddings.word_embeddings": "token_embd",
    "embeddings.position_embeddings": "position_embd",
    "embeddings.token_type_embeddings": "token_types",
    "embeddings.LayerNorm": "token_embd_norm",
}
# Of several names, a file has the first that applies. The later ones are other families' or
# Ollama's. A name with + stands for two tensors, the one after the other.
_IN_A_LAYER = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm ffn_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.qkv_proj": "attn_qkv attn_q+attn_k+attn_v",
    "self_attn.o_proj": "attn_output attn_out",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.sinks": "attn_sinks.weight attn_sinks",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.gate_up_proj": "ffn_gate+ffn_up ffn_up",
    "mlp.down_proj": "ffn_down",
    # Experts
    "mlp.gate": "ffn_gate_inp",
    "mlp.router": "ffn_gate_inp",
    "experts.gate_proj": "ffn_gate_exps",
    "experts.up_proj": "ffn_up_exps",
    "experts.down_proj": "ffn_down_exps",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    # Gemma 4
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "router": "ffn_gate_inp",
    "router.proj": "ffn_gate_inp",
    "router.per_expert_scale": "ffn_down_exps.scale ffn_gate_inp.per_expert_scale",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale.weight",
    # Granite 4
    "shared_mlp.input_linear": "ffn_gate_shexp+ffn_up_shexp ffn_gate+ffn_up",
    "shared_mlp.output_linear": "ffn_down_shexp ffn_down",
    "mamba.in_proj": "ssm_in",
    "mamba.conv1d": "ssm_conv1d",
    "mamba.dt_bias": "ssm_dt.bias",
    "mamba.A_log": "ssm_a",
    "mamba.D": "ssm_d",
    "mamba.norm": "ssm_norm",
    "mamba.out_proj": "ssm_out",
    # Qwen3.5
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.dt_bias": "ssm_dt.bias ssm_dt",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    # LFM2
    "operator_norm": "attn_norm",
    "ffn_norm": "ffn_norm",
    "self_attn.q_layernorm": "attn_q_norm",
    "self_attn.k_layernorm": "attn_k_norm",
    "self_attn.out_proj": "attn_output",
    "conv.conv": "shortconv.conv",
    "conv.in_proj": "shortconv.in_proj",
    "conv.out_proj": "shortconv.out_proj",
    "feed_forward.w1": "ffn_gate",
    "feed_forward.w3": "ffn_up",
    "feed_forward.w2": "ffn_down",
    # GPT-2
    "ln_1": "attn_norm",
    "ln_2": "ffn_norm",
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
    # BERT
    "attention.self.query": "attn_q",
    "attention.self.key": "attn_k",
    "attention.self.value": "attn_v",
    "attention.output.dense": "attn_output",
    "attention.output.LayerNorm": "attn_output_norm",
    "intermediate.dense": "ffn_up",
    "output.dense": "ffn_down",
    "output.LayerNorm": "layer_output_norm",
}
# The converter may put the parts of one matrix into one tensor, in order.
_FUSED = {
    **dict.fromkeys(("attn_q", "attn_k", "attn_v"), "attn_qkv"),
    **dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), "ffn_gate_up_exps"),
    **dict.fromkeys(("attn_qkv", "attn_gate"), "attn_qkv_gate"),
    **dict.fromkeys(("ssm_beta", "ssm_alpha"), "ssm_beta_alpha"),
}
_LAYER = re.compile(r"(?:model\.layers|transformer\.h|encoder\.layer)\.(\d+)\.(.+)")
_EXPERT = re.compile(r"(mlp\.)?experts\.\d+\.")
_ENDING = re.compile(r"(.+?)(\.weight|\.bias|\.scale)?")


def gguf_names(original: str) -> list[list[str]]:
    """The ways in which a file may hold a tensor, each as one or more of its own."""
    whole = _ENDING.fullmatch(original)
    assert whole
    module, ending = whole[1], whole[2] or ""
    if layer := _LAYER.fullmatch(module):
        module = _EXPERT.sub("experts.", layer[2].replace("block_sparse_moe.", "mlp."))
        prefix, ways = f"blk.{layer[1]}.", _IN_A_LAYER[module]
    else:
        prefix, ways = "", _WHOLE_MODEL[module]
    return [[f"{prefix}{name}{ending}" for name in way.split("+")] for way in ways.split()]


def fused_name(name: str) -> str | None:
    """The tensor that holds this one, in a file that fuses it with its neighbours."""
    steps = name.split(".")
    if len(steps) != 4 or steps[2] not in _FUSED:
        return None
    return ".".join((*steps[:2], _FUSED[steps[2]], steps[3]))
