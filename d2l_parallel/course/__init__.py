"""What only the course needs."""
