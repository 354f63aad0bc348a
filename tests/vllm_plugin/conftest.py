import os
import tempfile
from pathlib import Path

HERE, CACHE = Path(__file__).parent, tempfile.TemporaryDirectory()
# Set before vLLM is imported, and inherited by the processes that it starts.
os.environ |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
os.environ |= {"HF_HUB_OFFLINE": "1", "VLLM_CACHE_ROOT": CACHE.name, "VLLM_CONFIG_ROOT": CACHE.name}
os.environ |= {"PYTHONPATH": str(HERE), "CUDA_VISIBLE_DEVICES": "-1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
