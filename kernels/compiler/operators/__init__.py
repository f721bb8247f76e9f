"""Each C++ operator as a function of values, next to its gradient."""
