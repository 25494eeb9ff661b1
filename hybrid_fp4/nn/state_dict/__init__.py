"""A layer's `state_dict()` and `load_state_dict()`.

A state has ModelOpt's names and layout (`modelopt`), while a layer keeps its block scales in the
128x4 order that the kernels read. As with torch's layers, a write to a state must still reach the
layer. So `views` gives real views where it can, and `write_through` tensors elsewhere, which `sync`
keeps equal to the layer's buffers. `save_load` has the hooks that torch calls.
"""
