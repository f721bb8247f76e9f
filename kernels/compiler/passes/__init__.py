"""Functions from a graph to a graph, and at last to a schedule over one arena."""
