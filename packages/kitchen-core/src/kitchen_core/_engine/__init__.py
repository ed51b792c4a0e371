"""Takes a call from an op's declaration to its kernel or its reference."""
