"""Getting steps out of environments: the set-up, the schedule and three step loops."""
