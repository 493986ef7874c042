"""Hypervisors, behind one interface."""
