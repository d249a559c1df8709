"""What vLLM's model classes and their configs call things. Supporting a family starts here.

A class that builds a `QKVParallelLinear` from the usual names needs no entry: it is `ATTENTION`.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from vllm_tppad.layout.formats import Format
from vllm_tppad.layout.heads import Heads

Names = tuple[str, ...]  # of a constructor's argument or a config's key; the first that is set counts
Lookup = Callable[[Names], Any]
Axes = tuple[str | None, ...]  # for each stacked part of a tensor: Q, KV, or None if every rank has it all
Q, KV = "query", "kv"
HIDDEN = ("hidden_size", "embed_dim")


@dataclass(frozen=True)
class Block:
    """A kind of module that is split by heads."""

    name: str = "attention"
    group: str = "KV"  # what messages call its groups
    query: Names = ("num_heads", "num_attention_heads")
    kv: Names = ("num_kv_heads", "num_key_value_heads")  # if none is set, each head is its own group
    width: Names = ("head_dim", "head_size")  # a head's columns in the output projection
    rows: Names = ()  # sizes that add up to a head's rows in the input projections, if not `width`
    kv_rows: Names = ()
    wide: Names = ("projection_size", *HIDDEN)  # grows with the heads if it is heads x width
    stock_repeats: Literal["any", "single", "none"] = "any"
    unrepeatable_if: Names = ()
    linears: Mapping[str, tuple[Axes, ...]] = field(default_factory=dict)  # if not along the query heads
    parameters: Mapping[str, Axes] = field(default_factory=lambda: {"sinks": (Q,)})  # with own loaders
    norms: Mapping[str, str] = field(default_factory=dict)  # RMS norms across heads
    state: Mapping[str, str] = field(default_factory=dict)  # attributes that size a recurrent state
    slopes: str | None = None  # the function of the class's module that gives ALiBi slopes
    audited: bool = True  # False: accept only what can be accounted for without knowing the class

    def heads(self, lookup: Lookup, format: Format) -> Heads:
        query, width = int(lookup(self.query)), self.head_width(lookup)
        kv = int(lookup(self.kv) or query)
        rows = math.gcd(*(lookup((name,)) or 0 for name in self.rows)) or width
        return Heads(
            query,
            kv,
            query_unit=math.lcm(_sharing(format.rows, rows), _sharing(format.columns, width)),
            kv_unit=_sharing(format.rows, lookup(self.kv_rows) or rows),
            repeatable=not lookup(self.unrepeatable_if),
            stock_repeats=self.stock_repeats,
            cached=not self.state,
            at_load_time=format.at_load_time,
        )

    def head_width(self, lookup: Lookup) -> int:
        return int(lookup(self.width) or lookup(self.wide) // lookup(self.query))


def _sharing(block: int, size: int) -> int:
    """How many heads of this size fill whole blocks."""
    return block // math.gcd(block, size)


ATTENTION = Block(linears={"k_proj": ((KV,),), "v_proj": ((KV,),)}, audited=False)
AUDITED = replace(ATTENTION, audited=True)
UNREPEATED = replace(ATTENTION, stock_repeats="none")  # stock fails on more ranks than KV heads
QK_NORMS = {"q_norm": Q, "k_norm": KV}
MLA = Block(
    kv=(),
    width=("v_head_dim",),
    rows=("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"),
    wide=(),
    linears={"fused_qkv_a_g_proj": ((None, None, Q),)},
)
GROUPED_MLA = Block(  # DeepSeek-V4: the output projection works on groups of heads
    group="output",
    kv=("o_groups",),
    wide=(),
    stock_repeats="none",
    unrepeatable_if=("o_groups",),
    linears={"wo_a": ((KV,),), "wo_b": ((KV,),)},
    parameters={"attn_sink": (Q,)},
)
MAMBA2 = Block(
    "Mamba",
    "state",
    query=("mamba_num_heads", "mamba_n_heads", "num_heads"),
    kv=("mamba_n_groups", "n_groups"),
    width=("mamba_head_dim", "mamba_d_head", "head_dim"),
    kv_rows=("ssm_state_size", "mamba_d_state", "state_size"),
    wide=("intermediate_size",),
    stock_repeats="single",
    linears={"conv1d": ((Q, KV, KV),), "in_proj": ((Q, Q, KV, KV, Q),), "out_proj": ((Q,),), "*": ()},
    parameters=dict.fromkeys(("A", "D", "dt_bias", "norm.weight"), (Q,)),
    state={"num_heads": Q, "intermediate_size": Q, "n_groups": KV, "model_n_groups": KV},
)
DELTA_NET = Block(
    "delta-net",
    "key",
    query=("linear_num_value_heads",),
    kv=("linear_num_key_heads",),
    width=("linear_value_head_dim",),
    kv_rows=("linear_key_head_dim",),
    wide=(),
    stock_repeats="none",
    unrepeatable_if=("gqa_interleaved_layout",),  # Qwen3-Next stores each group's q, k, v and z together
    linears={"conv1d": ((KV, KV, Q),), "in_proj_qkvz": ((KV, KV, Q, Q), (KV,)), "in_proj_ba": ((Q, Q), (Q,))},
    parameters={"A_log": (Q,), "dt_bias": (Q,), "conv1d.weight": (KV, KV, Q)},
    state={"num_v_heads": Q, "num_k_heads": KV},
)
KDA = Block(
    "KDA",
    query=("linear_attn_config.num_heads",),
    kv=(),
    width=("linear_attn_config.head_dim",),
    wide=(),
    stock_repeats="none",
    linears={"in_proj_qkvgfab": ((Q, Q, Q, Q, None, Q),), "conv1d": ((Q, Q, Q),)},
    parameters={"A_log": (Q,), "dt_bias": (Q,), "conv1d.weight": (Q, Q, Q)},
    state={"num_heads": Q, "projection_size": Q},
)

# Class names in vLLM. None: the class keeps itself whole on every rank when its heads do not divide.
BLOCKS: dict[str, Block | None] = {
    "BloomAttention": replace(AUDITED, slopes="_get_alibi_slopes"),
    "CohereAttention": replace(AUDITED, parameters={"q_norm.weight": (Q,), "k_norm.weight": (KV,)}),
    "Gemma4Attention": AUDITED,
    "MiniMaxM2Attention": replace(AUDITED, norms=QK_NORMS),
    "OAIAttention": UNREPEATED,
    "Qwen2_5_VisionAttention": AUDITED,
    "DeepseekV2Attention": MLA,
    "DeepseekV2MLAAttention": MLA,
    "DeepseekV32Attention": MLA,
    "KimiK3DSAAttention": MLA,
    "MultiHeadLatentAttention": MLA,
    "DeepseekV4Attention": GROUPED_MLA,
    "MambaMixer2": MAMBA2,
    "QwenGatedDeltaNetAttention": DELTA_NET,
    "KimiK3DeltaAttention": KDA,
    "DeepseekV4VisionAttention": None,
    "InternParallelAttention": None,
    "MoonViTEncoderLayer": None,
}

# The same, by model type, where it changes whether stock vLLM runs the model.
ATTENTION_OF = {"gpt_oss": UNREPEATED, **dict.fromkeys(("olmo2", "olmo3", "olmoe"), UNREPEATED)}

# Classes whose constructor asserts that TP divides a config's key, although nothing in it needs that.
NEEDLESS_CHECKS = {"MLPBlock": "intermediate_size", "KimiLinearModel": "num_attention_heads"}

# Attention classes that reach their cache only by calling `attn`, and end in `o_proj`. In a layer that a rank
# sits out they borrow a cache, which matters to hybrids, with their few attention layers.
BORROWERS = frozenset({"Qwen3NextAttention", "NemotronHAttention", "GraniteMoeHybridAttention"})

# Classes of transformers that chunk one projection into gate and up.
PACKED_MLPS = frozenset({"Phi3MLP", "GlmMLP", "Glm4MLP"})

# A config has layers of this kind if it sets one of these keys.
RECURRENT = {
    ("mamba_num_heads", "mamba_n_heads"): MAMBA2,
    ("linear_num_key_heads",): DELTA_NET,
    ("linear_attn_config.num_heads",): KDA,
}

# Arguments that a model type passes to a block's constructor, and that its config does not state.
IMPLIED = {"qwen3_next": {"gqa_interleaved_layout": True}}

# Keys of a text config.
MLP_WIDTH = ("intermediate_size_mlp", "intermediate_size", "ffn_hidden_size", "ffn_dim", "n_inner")
EXPERT_COUNT = ("n_routed_experts", "num_local_experts", "num_experts")
EXPERT_WIDTH = ("moe_intermediate_size", "expert_intermediate_size")  # if unset, `intermediate_size`
SHARED_EXPERT_COUNT = ("n_shared_experts", "num_shared_experts")
SHARED_EXPERT_WIDTH = (
    "moe_shared_expert_intermediate_size",
    "shared_expert_intermediate_size",
    "shared_intermediate_size",
)
ACTIVATION = ("mlp_hidden_act", "hidden_act")
UNGATED = ("relu2",)  # its values
INDEXER = ("index_topk", "dsa_config")
VOCABULARIES = {
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), "a vocabulary"),
    "draft_vocab_size": "a draft vocabulary",
    "type_vocab_size": "a token-type table",
}

# Model types whose own loader rounds each rank's expert columns up to whole blocks.
OWN_EXPERT_LOADER = frozenset({"gpt_oss"})

# Beginnings of model types whose checkpoints and loaders give each head its own blocks of scales.
OWN_QKV_LOADER = ("mimo_v2",)

# Model types that pad a block-quantised shared expert to whole blocks themselves.
PADDED_SHARED_EXPERT = ("deepseek_v4", "deepseek_v41", "deepseek_v41_text")

# Beginnings of a `vision_config`'s model type: towers that vLLM splits whether or not TP divides them.
SPLIT_TOWERS = ("clip", "idefics3", "llama4", "qwen2_5_vl", "qwen3", "siglip", "smolvlm")
SPLIT_TOWER_MLPS = (*SPLIT_TOWERS, "intern_vit")
