"""The vmap engine: runs that take the same step are stacked with torch.func, on any device."""
