"""The Jupyter kernel: transport, shell, event loop and variable inspection."""
