"""A run's optimiser: how it is built, how it steps in plain PyTorch, and how its state is carried over."""
