"""Hand-written inline-PTX kernels: their legal configurations and launch descriptions."""
