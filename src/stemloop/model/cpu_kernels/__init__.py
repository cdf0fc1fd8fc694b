"""Kernels for the work between matrix products on a CPU, written in Python and compiled by numba.

Each has a plain reference in torch, beside its caller. The large products stay with oneDNN.
"""
