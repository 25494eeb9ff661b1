"""The public functions: they check their arguments and hand a problem to the dispatcher."""
