"""Guard the two tensor views between DeepEP's low-latency exchange and DeepGEMM's masked GEMM."""

from vllm_tppad.patching import Patches
from vllm_tppad.runtime import views

MOE = "vllm.model_executor.layers.fused_moe"
MASKED_GEMM = f"{MOE}.experts.batched_deep_gemm_moe:BatchedDeepGemmExperts"
LOW_LATENCY = f"{MOE}.prepare_finalize.deepep_ll:DeepEPLLPrepareAndFinalize"

patches = Patches()
patches.wrap(f"{MASKED_GEMM}.apply", "output", "hidden_states")(views.masked_gemm)
patches.wrap(f"{LOW_LATENCY}.prepare_async", "a1", "topk_weights", "topk_ids", "num_experts")(views.dispatch)
patches.wrap(f"{LOW_LATENCY}._finalize", "output", "fused_expert_output")(views.combine)
