"""What runs inside Ray's workers. Each is built once with its Seat, and called for each job."""
