"""A fast engine runs a step's Python once, not every time. The guard asks: did that change Python state?

`reach` lists all that the step touched, `snapshot` compares it and puts it back, and `watch` follows the step
as it runs. What the guard cannot see into, it refuses.

A *holder* is one object that holds others, such as a dict or a function's closure, with its contents at the
time. A *trial* runs the step under a watch and then undoes it. `calls` logs the trial's PyTorch calls.
"""
