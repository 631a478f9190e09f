"""What every layer may need to know of torch, without importing it."""
