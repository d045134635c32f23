"""`lamina bench --request-rate`: latency and goodput under Poisson arrivals, at the engine or at a server."""
