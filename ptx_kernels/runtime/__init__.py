"""From a launch description to a running kernel: NVRTC, the disk cache and the driver."""
