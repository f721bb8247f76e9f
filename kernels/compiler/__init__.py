"""Turns a step of ordinary PyTorch into a plan for the kernels. It knows nothing of runs or seeds.

Each folder imports only those before it: ir, ops, passes, trace, and cpu or gpu.
"""
