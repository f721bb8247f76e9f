"""The release. It has a file of its own so that any module can import it without the public names."""

__version__ = "0.2.0"
