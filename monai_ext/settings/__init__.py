"""Each job's settings, declared once. The flags, their help, the checks and the Python arguments are made from them."""
