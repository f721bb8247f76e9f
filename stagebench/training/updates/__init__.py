"""Records the update of a step, which is all that follows its first gradient: clipping, optimisers, hook."""
