"""The proxies that the code of a model runs on, and the nodes that they record."""
