"""Makes PyTorch's calls right under vmap, as `compiler/trace/lowering` makes them native. It knows no run."""
