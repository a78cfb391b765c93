"""The torch runner: a decoder over the paged KV cache, in plain torch or on Triton kernels."""
