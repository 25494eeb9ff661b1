"""The vLLM plug-in. vLLM enters at `plugin.register`."""
