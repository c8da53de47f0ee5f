"""Recording in other processes, on this machine or on Ray."""
