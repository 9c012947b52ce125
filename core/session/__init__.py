"""One sampling run, from its plan to its report."""
