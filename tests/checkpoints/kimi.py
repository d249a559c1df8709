"""Kimi-Linear, K2.5 and K3, under the names that vLLM's loaders read. The towers come with no processor."""

# ruff: noqa: C408

import re
from types import SimpleNamespace

from tests.checkpoints import families, pretrained
from tests.checkpoints.files import read, write
from tests.checkpoints.tensors import linear, random_tensors, under

KDA = dict(kda_layers=[1, 3], full_attn_layers=[2, 4], num_heads=16, head_dim=128, short_conv_kernel_size=4)
LINEAR = dict(
    architectures=["KimiLinearForCausalLM"],
    model_type="kimi_linear",
    dtype="bfloat16",
    vocab_size=443,
    hidden_size=256,
    num_hidden_layers=4,
    max_position_embeddings=512,
    tie_word_embeddings=False,
    num_attention_heads=8,
    num_key_value_heads=8,
    q_lora_rank=None,
    kv_lora_rank=512,
    qk_nope_head_dim=128,
    qk_rope_head_dim=64,
    v_head_dim=128,
    mla_use_nope=True,
    linear_attn_config=KDA,  # its layers count from 1
    intermediate_size=1024,
    first_k_dense_replace=1,
    moe_intermediate_size=512,
    num_experts=8,
    num_experts_per_token=2,
    num_shared_experts=2,
)
FAMILIES = {
    "kimi_linear": LINEAR,
    "kimi_k3": dict(
        LINEAR,
        q_lora_rank=128,
        mla_use_output_gate=True,
        linear_attn_config=dict(KDA, use_full_rank_gate=True, gate_lower_bound=-5.0),
        attn_res_block_size=2,
        hidden_act="situ",
        activation_situ_beta=4.0,
        activation_situ_linear_beta=25.0,
        routed_expert_hidden_size=128,
        latent_moe_use_norm=True,
    ),
}
TOWER = dict(
    vt_num_hidden_layers=2,
    vt_hidden_size=128,
    vt_num_attention_heads=4,
    vt_intermediate_size=448,
    mm_hidden_size=128,
    text_hidden_size=256,
    patch_size=14,
    init_pos_emb_height=4,
    init_pos_emb_width=4,
)
FAMILIES |= {
    "kimi_k3_vl": dict(FAMILIES["kimi_k3"], vision_config=dict(TOWER, qkv_hidden_size=256)),
    "kimi_k25": dict(families.FAMILIES["deepseek_v3"], model_type="deepseek_v3", vision_config=TOWER),
}


def save(folder, settings):
    vision, k3 = settings.pop("vision_config", None), settings["model_type"] == "kimi_linear"
    (save_linear if k3 else pretrained.save)(folder, settings)
    if vision:
        text, tensors = read(folder)
        plain = {re.sub("^(vt|init)_", "", key): value for key, value in vision.items()}  # as K2.5 reads them
        config = dict(
            architectures=["KimiK3ForConditionalGeneration" if k3 else "KimiK25ForConditionalGeneration"],
            model_type="kimi_k3" if k3 else "kimi_k25",
            dtype=text["dtype"],
            media_placeholder_token_id=441,
            text_config=text,
            vision_config=vision if k3 else plain,
        )
        shapes = tower(SimpleNamespace(**vision), text["hidden_size"], k3)
        write(folder, config, under("language_model", tensors) | random_tensors(shapes))


def tower(v, hidden, k3):
    width, heads = v.vt_hidden_size, getattr(v, "qkv_hidden_size", v.vt_hidden_size)

    def norm(name, size=width):
        return {f"{name}.weight": (size,), f"{name}.bias": (size,)}

    layer = norm("norm0") | linear("wqkv", 3 * heads, width) | linear("wo", width, heads) | norm("norm1")
    layer |= linear("mlp.fc0", v.vt_intermediate_size, width) | linear(
        "mlp.fc1", width, v.vt_intermediate_size
    )
    shapes = norm("encoder.final_layernorm") | {
        "patch_embed.proj.weight": (width, 3, v.patch_size, v.patch_size),
        "patch_embed.proj.bias": (width,),
        "patch_embed.pos_emb.weight": (v.init_pos_emb_height, v.init_pos_emb_width, width),
    }
    for index in range(v.vt_num_hidden_layers):
        shapes |= under(f"encoder.blocks.{index}", layer)
    projector = linear("proj.0", 4 * width, 4 * width) | linear("proj.2", hidden, 4 * width)
    projector |= norm("post_norm", hidden) if k3 else norm("pre_norm")
    shapes = under("vision_tower", shapes) | under("mm_projector", projector)
    return {name: shape for name, shape in shapes.items() if not (k3 and name.endswith("bias"))}


def save_linear(folder, settings):
    c = SimpleNamespace(**settings)
    hidden = c.hidden_size

    def residuals(*names):
        names = names if hasattr(c, "attn_res_block_size") else ()
        return {
            f"{n}_res_{part}.weight": s
            for n in names
            for part, s in (("norm", (hidden,)), ("proj", (1, hidden)))
        }

    shapes = {"embed_tokens.weight": (c.vocab_size, hidden), "norm.weight": (hidden,)} | residuals(
        "output_attn"
    )
    for index in range(c.num_hidden_layers):
        layer = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
        layer |= under("self_attn", kda(c) if index + 1 in c.linear_attn_config["kda_layers"] else mla(c))
        if index < c.first_k_dense_replace:
            layer |= under("mlp", mlp(hidden, c.intermediate_size))
        else:
            layer |= under("block_sparse_moe", moe(c))
        shapes |= under(f"layers.{index}", layer | residuals("self_attention", "mlp"))
    write(
        folder, settings, random_tensors(under("model", shapes) | {"lm_head.weight": (c.vocab_size, hidden)})
    )


def kda(c):
    k = SimpleNamespace(**c.linear_attn_config)
    width, hidden = k.num_heads * k.head_dim, c.hidden_size
    shapes = {"A_log": (k.num_heads,), "dt_bias": (width,), "b_proj.weight": (k.num_heads, hidden)}
    shapes |= {"o_norm.weight": (k.head_dim,), "o_proj.weight": (hidden, width)}
    for x in "qkv":
        shapes |= {
            f"{x}_proj.weight": (width, hidden),
            f"{x}_conv1d.weight": (width, 1, k.short_conv_kernel_size),
        }
    full_rank = getattr(k, "use_full_rank_gate", False)
    for x in "f" if full_rank else "fg":
        shapes |= {f"{x}_a_proj.weight": (k.head_dim, hidden), f"{x}_b_proj.weight": (width, k.head_dim)}
    return shapes | ({"g_proj.weight": (width, hidden)} if full_rank else {})


def mla(c):
    heads, hidden = c.num_attention_heads, c.hidden_size
    queries = heads * (c.qk_nope_head_dim + c.qk_rope_head_dim)
    shapes = {
        "kv_a_proj_with_mqa.weight": (c.kv_lora_rank + c.qk_rope_head_dim, hidden),
        "kv_a_layernorm.weight": (c.kv_lora_rank,),
        "kv_b_proj.weight": (heads * (c.qk_nope_head_dim + c.v_head_dim), c.kv_lora_rank),
        "o_proj.weight": (hidden, heads * c.v_head_dim),
    }
    if getattr(c, "mla_use_output_gate", False):
        shapes["g_proj.weight"] = (heads * c.v_head_dim, hidden)
    if not (rank := c.q_lora_rank):
        return shapes | {"q_proj.weight": (queries, hidden)}
    return shapes | {
        "q_a_proj.weight": (rank, hidden),
        "q_a_layernorm.weight": (rank,),
        "q_b_proj.weight": (queries, rank),
    }


def mlp(hidden, width, names=("gate_proj", "up_proj", "down_proj")):
    shapes = ((width, hidden), (width, hidden), (hidden, width))
    return {f"{name}.weight": shape for name, shape in zip(names, shapes, strict=True)}


def moe(c):
    hidden, latent = c.hidden_size, getattr(c, "routed_expert_hidden_size", None)
    shapes = {"gate.weight": (c.num_experts, hidden), "gate.e_score_correction_bias": (c.num_experts,)}
    shapes |= under("shared_experts", mlp(hidden, c.num_shared_experts * c.moe_intermediate_size))
    for expert in range(c.num_experts):
        shapes |= under(
            f"experts.{expert}", mlp(latent or hidden, c.moe_intermediate_size, ("w1", "w3", "w2"))
        )
    if latent:
        shapes["routed_expert_down_proj.weight"] = (latent, hidden)
        shapes["routed_expert_norm.weight"] = (latent,)
        shapes["routed_expert_up_proj.weight"] = (hidden, latent)
    return shapes
