"""The compiled kernels under stagebench. Internal: import the public names from `stagebench`."""
