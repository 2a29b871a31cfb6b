"""Model shapes, servers and timers for the benchmarks and the tuner."""
