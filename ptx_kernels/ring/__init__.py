"""The `ring` family on `mma.sync` and `cp.async`, whose source is `csrc/ring`."""
