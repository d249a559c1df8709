"""Step-3.5: more heads in its sliding layers, a gate for each head, and experts in stacks."""

from tests.checkpoints import families
from tests.checkpoints.files import write
from tests.checkpoints.tensors import random_tensors, under

SLIDING = {"attention_type": "sliding_attention", "num_attention_heads": 12, "num_attention_groups": 4}
FAMILIES = {
    "step3p5": {key: value for key, value in families.HEADS.items() if key != "num_key_value_heads"}
    | {
        "architectures": ["Step3p5ForCausalLM"],
        "num_attention_groups": 4,
        "attention_other_setting": SLIDING | {"head_dim": 32},
        "layer_types": ["full_attention", *["sliding_attention"] * 3],
        "sliding_window": 16,
        "use_head_wise_attn_gate": True,
        "moe_layers_enum": "1,2,3",
        "moe_num_experts": 8,
        "moe_top_k": 2,
        "moe_intermediate_size": 512,
        "share_expert_dim": 320,
        "moe_router_scaling_factor": 1.5,
        "norm_expert_weight": True,
        "use_moe_router_bias": True,
        "need_fp32_gate": True,
        "rope_theta": 1e4,
        "tie_word_embeddings": False,
    }
}


def save(folder, config):
    hidden, width, experts = config["hidden_size"], config["head_dim"], config["moe_num_experts"]
    table = (config["vocab_size"], hidden)
    shapes = {"model.embed_tokens.weight": table, "lm_head.weight": table, "model.norm.weight": (hidden,)}

    def mlp(name, columns, *stack):
        sides = {"gate": (columns, hidden), "up": (columns, hidden), "down": (hidden, columns)}
        return {f"{name}.{part}_proj.weight": (*stack, *shape) for part, shape in sides.items()}

    for index, kind in enumerate(config["layer_types"]):
        heads = (SLIDING if kind == SLIDING["attention_type"] else config)["num_attention_heads"]
        kv_rows = config["num_attention_groups"] * width
        rows = {"q": heads * width, "k": kv_rows, "v": kv_rows, "g": heads}
        layer = {f"self_attn.{name}_proj.weight": (count, hidden) for name, count in rows.items()}
        layer |= {"self_attn.o_proj.weight": (hidden, heads * width)}
        layer |= dict.fromkeys(("self_attn.q_norm.weight", "self_attn.k_norm.weight"), (width,))
        layer |= dict.fromkeys(("input_layernorm.weight", "post_attention_layernorm.weight"), (hidden,))
        if index:
            layer |= mlp("moe", config["moe_intermediate_size"], experts)
            layer |= mlp("share_expert", config["share_expert_dim"])
            layer |= {"moe.gate.weight": (experts, hidden), "moe.router_bias": (experts,)}
        else:
            layer |= mlp("mlp", config["intermediate_size"])
        shapes |= under(f"model.layers.{index}", layer)
    write(folder, config, random_tensors(shapes))
