"""Running the scalar loop in other processes, on this machine or on Ray."""
