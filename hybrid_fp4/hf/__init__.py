"""The glue to transformers: loading, saving, and what its models need from our layers.

`import hybrid_fp4` must not import transformers. So `quantizer`, `registration`, `save`,
`model_config`, `model_methods` and `load_weights` are imported only once it is in use.
"""
