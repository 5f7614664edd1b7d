"""The network contract, and the built-in networks."""
