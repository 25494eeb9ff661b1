"""The `direct` family for few tokens, whose source is `csrc/direct`."""
