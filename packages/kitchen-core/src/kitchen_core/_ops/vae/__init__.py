"""The ops of kitchen-vae: convolutions and their norms."""
