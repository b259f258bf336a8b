"""From a scan to the image that the autoencoder takes, and back."""
