"""The CUDA kernel that takes over from Triton's WNA16 experts in small batches (`moe_wna16.cu`)."""

from torch import Tensor

from vllm_tppad.nogpu.sim.kernels.ops import check, op
from vllm_tppad.nogpu.sim.kernels.routing import pairs_by_expert
from vllm_tppad.nogpu.stand_ins.packing import unpack


@op("_moe_C::moe_wna16_gemm", tuning="BLOCK_SIZE_N")
def experts(
    input: Tensor,
    output: Tensor,
    b_qweight: Tensor,
    b_scales: Tensor,
    b_qzeros: Tensor | None,
    topk_weights: Tensor | None,
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_post_pad: Tensor,
    top_k: int,
    BLOCK_SIZE_M: int,
    BLOCK_SIZE_K: int,
    bit: int,
) -> Tensor:
    k, groups = input.size(1), b_scales.size(2)
    check(k % BLOCK_SIZE_K == 0, f"whole blocks of {BLOCK_SIZE_K} in {k} columns")
    check(BLOCK_SIZE_K * groups / k in (1, 2, 4, 8), "1, 2, 4 or 8 groups in a block")
    check(BLOCK_SIZE_M <= 64, "blocks of at most 64 tokens")
    rows = output.zero_().view(-1, output.size(-1))
    sorting = sorted_token_ids, expert_ids, num_tokens_post_pad, BLOCK_SIZE_M
    for expert, pairs in pairs_by_expert(*sorting, len(input) * top_k):
        zeros = 2 ** (bit - 1) if b_qzeros is None else unpack(b_qzeros[expert], bit, dim=0).unsqueeze(-1)
        values = unpack(b_qweight[expert], bit).unflatten(1, (groups, -1)) - zeros
        product = (
            input[pairs // top_k].float() @ (values * b_scales[expert].float().unsqueeze(-1)).flatten(1).T
        )
        if topk_weights is not None:
            product *= topk_weights.flatten()[pairs, None]
        rows[pairs] = product.to(rows.dtype)
    return output.clone()
