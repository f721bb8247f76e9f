"""What `python -m stagebench.profile` measures and shows."""
