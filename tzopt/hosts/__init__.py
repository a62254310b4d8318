"""Callbacks for the training frameworks that run the loop."""
