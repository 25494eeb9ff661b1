"""Hopper's `skinny` family for few tokens, whose source is `csrc/skinny`."""
