"""The paired permutation test: if two arms do not differ, each difference is as likely with either sign."""

from .flips import EXACT_LIMIT, RESAMPLES, sampled_flips
from .sign_flip import PermutationResult, permutation_test, plain_test

__all__ = ["EXACT_LIMIT", "RESAMPLES", "PermutationResult", "permutation_test", "plain_test", "sampled_flips"]
