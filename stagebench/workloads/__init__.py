"""The workloads of `standard_suite`. They use only names that `stagebench` exports."""
