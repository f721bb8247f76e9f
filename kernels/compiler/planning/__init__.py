"""From a recording to a plan that C++ runs: differentiate, fuse, slice the batch, lay out the arena."""
