"""Budgets and graph ranges, as pure functions of the configuration and the chip."""
