"""The back-end interface, its reference, and the back ends that implement it. Internal: nothing here is public."""
