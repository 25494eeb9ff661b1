"""The kernels of training. They are no family: each job has one kernel, so nothing is chosen."""
