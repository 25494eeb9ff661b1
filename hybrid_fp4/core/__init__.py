"""What every back end shares: formats, operands, problems, targets and the reference."""
