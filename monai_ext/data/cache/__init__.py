"""The latent cache: its format, its entries, and keeping them up to date."""
