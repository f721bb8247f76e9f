"""A step as plain data: typed buffers, views of them, and instructions."""
