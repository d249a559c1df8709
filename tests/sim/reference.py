"""Transformers' DeepSeek-V3.2, GLM-5 and DeepSeek-V4, made to round their keys and indexers as vLLM does."""

import sys
from unittest import mock

import torch

INDEXER_HEAD, ROTARY = 128, 64


def in_fp8(x, group):
    """With a power of two as the scale of each group of channels."""
    groups = x.float().unflatten(-1, (-1, group))
    scales = (groups.abs().amax(-1, keepdim=True).clamp_min(1e-4) / 448).log2().ceil().exp2()
    return ((groups / scales).to(torch.float8_e4m3fn).float() * scales).flatten(-2)


def logprobs(folder, tokens):
    """Of each token after the first."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)
    source, v4 = sys.modules[type(model).__module__], model.config.model_type == "deepseek_v4"
    attention, matmul = source.eager_attention_forward, torch.matmul

    def attend(module, query, key, value, *args, **kwargs):
        if v4:
            key = key.bfloat16().float()
            key = value = torch.cat([in_fp8(key[..., :-ROTARY], 64), key[..., -ROTARY:]], -1)
        with mock.patch("torch.matmul", matmul):
            return attention(module, query, key, value, *args, **kwargs)

    def score(queries, keys):
        if queries.size(-1) != INDEXER_HEAD:
            return matmul(queries, keys)
        if v4:
            queries = torch.cat([queries[..., :-ROTARY], queries[..., -ROTARY:].bfloat16()], -1)
            keys = keys.bfloat16()
        return in_fp8(queries, INDEXER_HEAD) @ in_fp8(keys.mT, INDEXER_HEAD).mT

    tokens = torch.tensor(tokens)
    with mock.patch.object(source, "eager_attention_forward", attend), mock.patch("torch.matmul", score):
        scores = model(tokens[None], use_cache=False).logits[0, :-1].log_softmax(-1)
    return scores.gather(1, tokens[1:, None])[:, 0].tolist()
