"""The long checks on a GPU. `scripts/stress` runs them; the other tests leave them out."""
