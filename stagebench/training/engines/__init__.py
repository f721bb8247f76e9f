"""The engines that advance a run."""
