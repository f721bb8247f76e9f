"""The built-in studies, one module each. They use the public interface alone, so any can be copied."""

NAMES = ("gain_sparse", "response_bottleneck", "partitioned_trunk", "lyapunov_guard", "joint_missingness")
