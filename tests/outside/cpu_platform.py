"""A vLLM platform for machines with no GPU, since vLLM's wheel has no CPU kernels. See `cpu_worker`."""

from vllm.platforms.cpu import CpuPlatform


class TorchPlatform(CpuPlatform):
    simple_compile_backend = "eager"

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return True  # vLLM's runner for CPUs with no Triton

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def check_and_update_config(cls, config):
        config.scheduler_config.async_scheduling = False
        config.compilation_config.cudagraph_capture_sizes = []
        config.compilation_config.custom_ops = ["none"]
        config.parallel_config.worker_cls = "tests.outside.cpu_worker.Worker"
