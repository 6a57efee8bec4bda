"""One adapter for each framework. It only tells the core what the framework did."""

# By the name that the job imports. Each has `install(module, probe)`.
ADAPTERS = {
    "torch": "pytorch",
    "tensorflow": "tensorflow",
    "jax": "jax",
    "keras": "keras",
    "tf_keras": "keras",
}
