"""Recording a JAX simulator with its policy, many steps in each call of one compiled program."""
