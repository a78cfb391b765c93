"""Patches that put further Triton kernels into a stock model, beyond attention and adapters.

Each tests its kernels on the model's own shapes as it is installed, and can be undone without the others.
"""
