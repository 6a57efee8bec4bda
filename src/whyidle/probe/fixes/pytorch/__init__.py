"""The switches for PyTorch, and the code for CUDA graphs that `feed` shares."""
