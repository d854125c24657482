"""What tests and benchmarks share, most of it to run and read GPU code with no GPU."""
