"""How one pass through the encoder or the decoder runs: its plan, its boxes, recomputation and offloading. Internal."""
