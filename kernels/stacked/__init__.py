"""What a stack of models computes with: batching rules, CUDA graphs, and kernels beside their references."""
