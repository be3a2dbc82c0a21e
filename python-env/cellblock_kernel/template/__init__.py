"""Prepares the template process, and configures each kernel that is forked from it."""
