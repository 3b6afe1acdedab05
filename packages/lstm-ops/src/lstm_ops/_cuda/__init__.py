"""The CUDA backend: cuDNN for what it can do, and Triton kernels for the rest.

Only `passes` and the kernels import Triton, and `layer` loads them at their first use.
"""
