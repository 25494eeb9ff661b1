"""What every kernel must compute, in plain torch. It runs on any device."""
