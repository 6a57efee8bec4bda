"""One adapter for each framework. It only tells the core what the framework did."""

# By the name that the job imports. Each has `install(module, probe)`.
ADAPTERS = {
    "torch": "pytorch",
    "tensorflow": "tensorflow",
    "jax": "jax",
    "keras": "keras",
    "tf_keras": "keras",
}

# What the launcher, the sandbox and `check` need to know of the frameworks.
TITLES = {"torch": "PyTorch", "tensorflow": "TensorFlow", "jax": "JAX"}
JOB_ID_VARIABLES = ("TORCHELASTIC_RUN_ID",)
DOWNLOAD_CACHE_VARIABLES = ("TORCH_HOME",)
COMPILE_CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR",)
# These open a file in compiled code: module, class, function, the path's place and name, and mode.
FILE_FUNCTIONS = (
    ("torch", "", "save", 1, "f", "w"),
    ("torch", "jit.RecursiveScriptModule", "save", 1, "f", "w"),
    ("safetensors.torch", "", "save_file", 1, "filename", "w"),
    ("torch", "jit", "load", 0, "f", "r"),
)
