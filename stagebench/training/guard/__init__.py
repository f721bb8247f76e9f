"""The vmap and native engines run a step's Python once, not every time. This checks that nothing is lost."""
