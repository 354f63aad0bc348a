"""The fast paths: CUDA graphs, Triton kernels, and modules that run them. install.py gives them to a model."""
