"""What finding runs is made of: filters, causes, counts and the overview."""
