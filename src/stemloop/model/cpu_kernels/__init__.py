"""Kernels for a layer's steps on a CPU, written in Python and compiled by numba.

Each has a plain reference in torch, beside its caller. The learner's large products use oneDNN.
"""
