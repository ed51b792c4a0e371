"""What `kitchen tune` does: finds the problems, and times each way of running them."""
