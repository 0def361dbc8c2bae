"""Registering node hooks on any module, and listing a model's hooks."""
