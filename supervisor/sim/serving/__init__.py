"""What a service costs on spot, and how much of the time it has its replicas."""
