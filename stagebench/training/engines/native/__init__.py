"""The native engine: the compiler records a step of ordinary PyTorch and plans it, and C++ runs it."""
