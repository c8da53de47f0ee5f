"""Getting steps out of environments: the plan, the schedule, and the loops that step."""
