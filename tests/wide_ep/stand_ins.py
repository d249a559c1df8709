"""DeepEP's low-latency buffer over gloo, and DeepGEMM's masked GEMM in torch.

Each asserts what the kernel's own source asserts (DeepEP: csrc/legacy/buffer.hpp and internode_ll.cu;
DeepGEMM: csrc/apis/gemm.hpp), and fills the rows that the kernel leaves unwritten with NaN.
"""

import inspect
import os
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

import torch
import torch.distributed as dist

from vllm_tppad.nogpu.stand_ins.deep_ep import show_to_vllm

FP8 = torch.float8_e4m3fn
TILE = 128

given = {}  # what vLLM last passed to a kernel, noted before any assertion


def to_fp8(x):
    """Values and scales, one scale for every 128 columns."""
    groups = x.float().unflatten(-1, (-1, 128))
    scales = groups.abs().amax(-1).clamp(min=1e-4) / 448
    return (groups / scales[..., None]).to(FP8).flatten(-2), scales


def from_fp8(values, scales):
    """Rows, or a weight in 128 x 128 blocks."""
    blocks = values.float().view(len(scales), len(values) // max(len(scales), 1), scales.size(1), 128)
    return (blocks * scales[:, None, :, None]).view(values.shape)


def unwritten(*shape, dtype):
    return torch.full((*shape[:-1], shape[-1] * dtype.itemsize), 255, dtype=torch.uint8).view(dtype)


def pack_rows(rows, length):
    """Each expert's rows in FP8, as [experts, length, columns], with column-major scales."""
    columns = rows[0].size(1)
    values = unwritten(len(rows), length, columns, dtype=FP8)
    scales = unwritten(len(rows), columns // 128, length, dtype=torch.float32).mT
    for expert, x in enumerate(rows):
        values[expert, : len(x)], scales[expert, : len(x)] = to_fp8(x)
    return values, scales


class Buffer:
    received = None  # tokens for each local expert, in the latest dispatch

    def __init__(
        self,
        group,
        num_nvl_bytes=0,
        num_rdma_bytes=0,
        low_latency_mode=False,
        num_qps_per_rank=24,
        allow_nvlink_for_low_latency_mode=True,
        allow_mnnvl=False,
        explicitly_destroy=False,
        enable_shrink=False,
    ):
        self.group, self.rank, self.ranks = group, group.rank(), group.size()
        self.nvlink_bytes = num_nvl_bytes
        self.rdma_bytes, self.queues = num_rdma_bytes, num_qps_per_rank
        self.queue_depth = int(os.environ.get("NVSHMEM_QP_DEPTH", "1024"))
        given.update(nvlink_bytes=num_nvl_bytes, queue_depth=self.queue_depth)
        assert low_latency_mode and num_qps_per_rank > 0
        assert num_nvl_bytes % 128 == 0 and num_nvl_bytes < 2**31
        assert num_rdma_bytes % 128 == 0 and num_rdma_bytes // 16 < 2**31 - 1
        assert self.ranks < 8 or self.ranks % 8 == 0

    def destroy(self):
        """With an NVLink buffer it runs `intranode::barrier`, which is compiled for three sizes."""
        assert not self.nvlink_bytes or min(self.ranks, 8) in (2, 4, 8)

    @staticmethod
    def get_low_latency_rdma_size_hint(num_max_dispatch_tokens_per_rank, hidden, num_ranks, num_experts):
        tokens, scales = num_max_dispatch_tokens_per_rank, hidden // 128
        dispatched, combined = 16 + max(2 * hidden, hidden + 4 * scales), 4 * scales + 2 * hidden
        send = max(tokens * dispatched, num_experts * tokens * combined)
        receive = num_experts * tokens * max(dispatched, combined)
        signal = (4 * num_experts + 127) // 128 * 128
        return (2 * (send + receive + signal) + 128) // 128 * 128

    def _check(self, topk_idx, tokens, hidden, experts):
        assert self.queue_depth >= 2 * (tokens + 1)
        assert hidden in (2048, 2560, 3072, 4096, 5120, 6144, 7168, 8192)
        assert self.get_low_latency_rdma_size_hint(tokens, hidden, self.ranks, experts) <= self.rdma_bytes
        assert topk_idx.ndim == 2 and topk_idx.is_contiguous() and topk_idx.dtype == torch.int64
        assert len(topk_idx) <= tokens and topk_idx.size(1) <= 11

    def _exchange(self, outgoing):
        """Send `outgoing[r]` to rank r, by way of rank 0: full meshes are slow with more ranks than cores."""
        through = {"group": self.group}
        table, incoming = [None] * self.ranks if self.rank == 0 else None, [None]
        dist.gather_object(outgoing, table, group_dst=0, **through)
        dist.scatter_object_list(incoming, table and list(zip(*table, strict=True)), group_src=0, **through)
        return incoming[0]

    def low_latency_dispatch(
        self,
        x,
        topk_idx,
        num_max_dispatch_tokens_per_rank,
        num_experts,
        use_fp8=True,
        round_scale=False,
        use_ue8m0=False,
        async_finish=False,
        return_recv_hook=False,
    ):
        tokens, hidden, local = num_max_dispatch_tokens_per_rank, x.size(1), num_experts // self.ranks
        given.update(experts=num_experts, tokens=tokens)
        self._check(topk_idx, tokens, hidden, num_experts)
        assert x.ndim == 2 and x.is_contiguous() and x.dtype == torch.bfloat16 and len(x) == len(topk_idx)
        assert num_experts % self.ranks == 0
        assert self.queues >= local and self.ranks * tokens % 4 == 0
        assert use_fp8 and hidden % 512 == 0 and not (use_ue8m0 or (async_finish and return_recv_hook))

        outgoing = []
        for rank in range(self.ranks):
            token, choice = torch.where(topk_idx // local == rank)
            outgoing.append((x[token].float().numpy(), (topk_idx[token, choice] % local).numpy()))
        incoming = self._exchange(outgoing)
        arrived, slots = (torch.cat([torch.from_numpy(part[i]) for part in incoming]) for i in (0, 1))
        Buffer.received = counts = slots.bincount(minlength=local).int()
        packed = pack_rows([arrived[slots == slot] for slot in range(local)], self.ranks * tokens)
        handle = (slots, [len(part[1]) for part in incoming], tokens, hidden, num_experts)
        return packed, counts, handle, None, (lambda: None) if return_recv_hook else None

    def low_latency_combine(
        self,
        x,
        topk_idx,
        topk_weights,
        handle,
        zero_copy=False,
        async_finish=False,
        return_recv_hook=False,
        out=None,
    ):
        slots, by_source, tokens, hidden, experts = handle
        local = experts // self.ranks
        given["combine"] = tuple(x.shape)
        self._check(topk_idx, tokens, hidden, experts)
        assert x.ndim == 3 and x.is_contiguous() and x.dtype == torch.bfloat16
        assert x.shape[:2] == (local, self.ranks * tokens)
        assert topk_weights.shape == topk_idx.shape and topk_weights.is_contiguous()
        assert topk_weights.dtype == torch.float32
        assert out.shape == (len(topk_idx), x.size(2)) and out.is_contiguous() and out.dtype == x.dtype

        results = torch.empty(len(slots), hidden, dtype=torch.float32)
        for slot in range(local):
            results[slots == slot] = x[slot, : int((slots == slot).sum())].float()
        total = torch.zeros(out.shape, dtype=torch.float32)
        for rank, rows in enumerate(self._exchange([part.numpy() for part in results.split(by_source)])):
            token, choice = torch.where(topk_idx // local == rank)
            total.index_add_(0, token, torch.from_numpy(rows) * topk_weights[token, choice, None])
        return out.copy_(total), None, (lambda: None) if return_recv_hook else None

    get_dispatch_layout = dispatch = combine = staticmethod(lambda: None)  # no test reaches these


def masked_gemm(a, b, d, masked_m, expected_m):
    """Like the kernel, store whole row tiles, at offsets into all the experts' rows together."""
    (a, a_scales), (b, b_scales) = a, b
    (groups, m, k), n = a.shape, b.size(1)
    given["gemm"] = tuple(d.shape)
    assert d.ndim == 3
    assert b.shape == (groups, n, k) and d.shape == (groups, m, n) and masked_m.shape == (groups,)
    assert a.dtype == b.dtype == FP8 and d.dtype == torch.bfloat16 and masked_m.dtype == torch.int32
    assert a.stride(-1) == b.stride(-1) == 1 and d.stride() == (m * n, n, 1) and expected_m > 0
    assert a_scales.shape == (groups, m, k // 128) and b_scales.shape == (groups, n // 128, k // 128)
    for group, count in reversed(list(enumerate(masked_m.tolist()))):  # blocks finish in any order
        if count:
            tiles = d.view(-1, n)[group * m :][: count + -count % TILE].fill_(torch.nan)
            x = from_fp8(a[group, :count], a_scales[group, :count])
            tiles[:count] = x @ from_fp8(b[group], b_scales[group]).T


def silu_mul_quant(y, tokens_per_expert, quant_scale_fmt, clamp_limit):
    assert y.ndim == 3 and tokens_per_expert.shape == (len(y),) and clamp_limit is None
    halves = (rows[:count].float().chunk(2, -1) for rows, count in zip(y, tokens_per_expert, strict=True))
    return pack_rows([torch.nn.functional.silu(gate) * up for gate, up in halves], y.size(1))


def install_deep_ep(**contents):
    """Make `import deep_ep` work."""
    module = sys.modules["deep_ep"] = module_from_spec(ModuleSpec("deep_ep", None))
    vars(module).update(contents or {"Buffer": Buffer, "Config": object, "EventOverlap": object})


def install_in_vllm():
    install_deep_ep()
    show_to_vllm()


def install_on_cpu_ranks():
    """Have CPU ranks take a GPU's path: vLLM's own DeepEP manager, kernel choice and batched experts."""
    from vllm.distributed.device_communicators import all2all
    from vllm.model_executor.layers.fused_moe import routed_experts
    from vllm.model_executor.layers.fused_moe.experts import batched_deep_gemm_moe as experts
    from vllm.model_executor.layers.fused_moe.oracle.base import MoEKernelOracle

    install_in_vllm()
    all2all.AgRsAll2AllManager = all2all.DeepEPLLAll2AllManager  # the only one that CPU ranks make

    # CPU ranks would dequantize the experts.
    layer = routed_experts.RoutedExperts
    layer._get_quant_method = inspect.unwrap(layer._get_quant_method)
    MoEKernelOracle.maybe_skip_for_requantization_source = classmethod(lambda cls: None)

    experts.is_deep_gemm_supported = lambda: True
    experts.get_mk_alignment_for_contiguous_layout = lambda: [TILE, 128]
    experts.fp8_m_grouped_gemm_nt_masked = masked_gemm
    experts.persistent_masked_m_silu_mul_quant = silu_mul_quant
    experts.BatchedDeepGemmExperts.prepare_fp8_weights = staticmethod(
        lambda layer, *tensors, **_: tensors[:4]
    )
