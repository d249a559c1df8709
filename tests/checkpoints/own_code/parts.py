"""Sizes and tables of shapes that these families share."""

# ruff: noqa: C408

from tests.checkpoints.tensors import under

HIDDEN, VOCABULARY, EXPERTS = 128, 443, 4
COMMON = dict(
    dtype="bfloat16",
    hidden_size=HIDDEN,
    vocab_size=VOCABULARY,
    max_position_embeddings=512,
    tie_word_embeddings=False,
    hidden_act="silu",
    num_experts_per_tok=2,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
)


def weights(**shapes):
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def norms(*names, width=HIDDEN):
    return {f"{name}.weight": (width,) for name in names}


def mlp(width, names=("gate_proj", "up_proj", "down_proj"), hidden=HIDDEN):
    return weights(**dict(zip(names, [(width, hidden), (width, hidden), (hidden, width)], strict=True)))


def experts(width, *names, hidden=HIDDEN):
    table = weights(gate=(EXPERTS, hidden))
    for expert in range(EXPERTS):
        table |= under(f"experts.{expert}", mlp(width, *names, hidden=hidden))
    return table


def attention(queries, keys, values, outputs):
    rows = dict(q_proj=queries, k_proj=keys, v_proj=values)
    return weights(**{name: (size, HIDDEN) for name, size in rows.items()}, o_proj=(HIDDEN, outputs))


def vocabulary(model="model", hidden=HIDDEN):
    return dict.fromkeys((f"{model}.embed_tokens.weight", "lm_head.weight"), (VOCABULARY, hidden))
