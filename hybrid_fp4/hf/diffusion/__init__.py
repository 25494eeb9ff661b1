"""The glue to diffusers, which is optional. No file imports it at its top level."""
