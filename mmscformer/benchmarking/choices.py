"""The settings that the benchmark knows."""

DTYPES = ("float32", "float16", "bfloat16")
TRAINING_RUNTIMES = ("plain", "eager", "compile")
CPU_RUNTIMES = (*TRAINING_RUNTIMES, "onnxruntime", "openvino")
CUDA_RUNTIMES = (*TRAINING_RUNTIMES, "cuda-graphs", "compile-graphs")
