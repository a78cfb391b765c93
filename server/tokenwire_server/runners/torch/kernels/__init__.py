"""Triton kernels. Only this package imports Triton, which CPU builds of torch lack.

An integer that varies between steps is never specialised on, so nothing compiles after start-up.
"""
