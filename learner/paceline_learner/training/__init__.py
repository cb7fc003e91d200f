"""What every algorithm trains with: capture, the optimiser, devices and saved state."""
