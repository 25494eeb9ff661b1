"""The glue to transformers: loading, saving, and what its models need from our layers.

`import hybrid_fp4` must not import transformers. So `load`, `experts`, `other_formats` and
`private` do not at their top level, and the other files are imported only once it is in use.
"""
