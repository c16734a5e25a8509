"""ATen as a dialect: its ops, their schemas and their fake values."""
