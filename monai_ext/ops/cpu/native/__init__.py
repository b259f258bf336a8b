"""The native back end for CPUs: a few files of C++, and the Python that builds, loads and calls them."""
