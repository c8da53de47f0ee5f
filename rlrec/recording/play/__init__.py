"""Recording a person, who plays in the browser."""
