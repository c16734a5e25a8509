"""What is known of ATen's ops."""
