"""What the tests and benchmarks share: the binary, mounts, MinIO and other people's readers."""
