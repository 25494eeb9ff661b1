"""Whole models: from a checkpoint, or converted in place."""
