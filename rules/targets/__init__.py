"""What back ends take."""
