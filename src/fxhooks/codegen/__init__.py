"""Python source for a traced graph, and what that source calls at its entry and exits."""
