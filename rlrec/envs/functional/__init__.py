"""Simulators written as pure JAX functions. Only `interface` can be imported without JAX."""
