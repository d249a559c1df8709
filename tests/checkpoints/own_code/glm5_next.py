"""GLM-5.3-Flash: KDA, sparse MLA with pooled index keys, and four residual streams."""

# ruff: noqa: C408

from tests.checkpoints.own_code import parts
from tests.checkpoints.tensors import under

HIDDEN = 512  # the least that the TileLang kernels take
HEADS, HEAD, LATENT, QUERY_LATENT = 4, 256, 512, 128
KDA_HEADS, KDA_HEAD, INDEX_HEADS, POOL = 4, 32, 4, 4
STREAMS, WIDTH = 4, 256
LAYERS = ["linear_attention", "indexed_attention", "linear_attention", "indexed_attention"]
MLPS = ["dense", "dense", "dense", "sparse"]
CONFIG = dict(
    architectures=["Glm5NextForConditionalGeneration"],
    model_type="glm5_next",
    text_config=dict(
        parts.COMMON,
        hidden_size=HIDDEN,
        num_hidden_layers=len(LAYERS),
        num_nextn_predict_layers=1,
        layer_types=LAYERS,
        mlp_layer_types=MLPS,
        first_k_dense_replace=MLPS.count("dense"),
        num_attention_heads=HEADS,
        num_key_value_heads=HEADS,
        q_lora_rank=QUERY_LATENT,
        mla_use_nope=True,
        index_n_heads=INDEX_HEADS,
        index_topk=128,
        index_kpool=POOL,
        indexer_rope_interleave=True,
        linear_num_heads=KDA_HEADS,
        linear_head_dim=KDA_HEAD,
        mhc=True,
        intermediate_size=2 * WIDTH,
        moe_intermediate_size=WIDTH,
        n_routed_experts=parts.EXPERTS,
        scoring_func="sigmoid",
        topk_method="noaux_tc",
    ),
    vision_config=dict(depth=1, hidden_size=128, num_heads=4, intermediate_size=256, out_hidden_size=HIDDEN),
)


def kda():
    width = KDA_HEADS * KDA_HEAD
    table = parts.weights(b_proj=(KDA_HEADS, HIDDEN), o_proj=(HIDDEN, width), o_norm=(KDA_HEAD,))
    for part in "qkv":
        table |= {f"{part}_proj.weight": (width, HIDDEN), f"{part}_conv1d.weight": (width, 1, 4)}
    for gate in "fg":
        table |= {f"{gate}_a_proj.weight": (KDA_HEAD, HIDDEN), f"{gate}_b_proj.weight": (width, KDA_HEAD)}
    return table | {"A_log": (KDA_HEADS,), "dt_bias": (width,)}


def mla():
    indexer = parts.weights(
        wq_b=(INDEX_HEADS * 128, QUERY_LATENT),
        wk=(128, HIDDEN),
        weights_proj=(INDEX_HEADS, HIDDEN),
        k_norm=(128,),
    )
    indexer |= {
        "k_norm.bias": (128,),
        "index_kpool_compress_ape": (POOL, 128),
        "index_kpool_compress_gate": (128, HIDDEN),
    }
    return under("indexer", indexer) | parts.weights(
        q_a_proj=(QUERY_LATENT, HIDDEN),
        q_a_layernorm=(QUERY_LATENT,),
        q_b_proj=(HEADS * HEAD, QUERY_LATENT),
        kv_a_proj_with_mqa=(LATENT, HIDDEN),
        kv_a_layernorm=(LATENT,),
        kv_b_proj=(2 * HEADS * HEAD, LATENT),
        o_proj=(HIDDEN, HEADS * HEAD),
    )


def layer(kind, mlp_kind):
    mlp = parts.mlp(2 * WIDTH, hidden=HIDDEN)
    if mlp_kind == "sparse":
        mlp = parts.experts(WIDTH, hidden=HIDDEN) | under("shared_experts", parts.mlp(WIDTH, hidden=HIDDEN))
        mlp["gate.e_score_correction_bias"] = (parts.EXPERTS,)
    table = under("self_attn", kda() if kind == "linear_attention" else mla()) | under("mlp", mlp)
    return table | parts.norms("input_layernorm", "post_attention_layernorm", width=HIDDEN)


def shapes():
    mixes = (2 + STREAMS) * STREAMS
    streams = dict(fn=(mixes, STREAMS * HIDDEN), base=(mixes,), scale=(3,))
    streams = {f"hc_{block}_{name}": shape for block in ("attn", "ffn") for name, shape in streams.items()}
    model = parts.norms("norm", width=HIDDEN)
    for index, kinds in enumerate(zip(LAYERS, MLPS, strict=True)):
        model |= under(f"layers.{index}", layer(*kinds) | streams)
    draft = parts.norms("enorm", "hnorm", "shared_head.norm", width=HIDDEN)
    draft |= parts.weights(eh_proj=(HIDDEN, 2 * HIDDEN)) | layer("indexed_attention", "sparse")
    prefix = "model.language_model"
    return parts.vocabulary(prefix, HIDDEN) | under(prefix, model | under(f"layers.{len(LAYERS)}", draft))
