"""Triton kernels. Only this package imports Triton, which CPU builds of torch lack.

No kernel specializes on an integer that varies between steps, so start-up compiles what steps need.
"""
