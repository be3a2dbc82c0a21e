"""What runs inside the template and the kernel."""
