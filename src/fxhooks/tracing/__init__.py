"""Recording a model as a graph."""
