"""vLLM's CPU platform, as on a processor for which it has no kernels of its own."""

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class Platform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER

    @classmethod
    def import_kernels(cls):
        import stand_in_operators

        for operator in stand_in_operators.OPERATORS:
            setattr(torch.ops._C, operator.__name__, operator)
        torch.ops._C.gelu_new = None  # looked up, and never called

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.compilation_config.custom_ops = ["none"]  # norms, rotations and activations in vLLM's own PyTorch
        vllm_config.parallel_config.worker_cls = "stand_in_layers.Worker"
        vllm_config.kernel_config.enable_jit_warmup = False
        super().check_and_update_config(vllm_config)

    @classmethod
    def get_attn_backend_cls(cls, *args, **kwargs):
        return "stand_in_layers.Backend"
