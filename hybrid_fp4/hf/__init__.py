"""The glue to transformers: loading, saving, and what its models need from our layers.

`import hybrid_fp4` must not import transformers. So the files that it reaches, such as `load` and
`experts`, do not at their top level, and the others are imported only once transformers is in use.
"""
